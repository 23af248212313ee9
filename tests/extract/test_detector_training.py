"""`train-detector`."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch
from support import edited_json, flags, run_extract

from roicache.cache_schema import Cache
from roicache.extract.datasets import read_dataset
from roicache.extract.detector_training import batches, loop


@pytest.fixture
def decoded(monkeypatch):
    """The stems of the photos that training decodes."""
    stems, load = [], batches.load_pixels
    monkeypatch.setattr(batches, "load_pixels", lambda path, key: stems.append(path.stem) or load(path, key))
    return stems


def test_a_trained_detector_saw_no_evaluation_image_and_feeds_extract(cli, data, tiny, tmp_path, monkeypatch):
    shutil.copytree(data / "refcoco", data / "refcocog")
    refs = pickle.loads((data / "refcoco/refs(unc).p").read_bytes())
    (data / "refcocog/refs(umd).p").write_bytes(
        pickle.dumps([{**ref, "split": "test"} for ref in refs if ref["image_id"] < 7])
    )
    offered, setup = set(), batches.Batches.__init__

    def spy(self, sets, *others):
        offered.update(*(dataset.images.id for dataset in sets))
        setup(self, sets, *others)
        sample = self.of_step(0)["data_samples"][0]
        assert len(sample.gt_instances.masks) == len(sample.gt_instances.bboxes) > 0

    monkeypatch.setattr(batches.Batches, "__init__", spy)
    Path("run/work").mkdir(parents=True)
    Path("run/work/notes.txt").write_text("mine")
    command = ["train-detector", "--freeze-trunk", *flags(**tiny, data=data, steps=3, run="run")]
    random_state = torch.get_rng_state()
    result = cli(*command)
    assert result.code == 0 and "mask AP50" in result.out and "in fp32" in result.err
    assert torch.equal(random_state, torch.get_rng_state()) and Path("run/work/notes.txt").read_text() == "mine"
    held_out = read_dataset("refcoco", data).evaluation_images() | set("123456")
    assert offered == {str(n) for n in range(1, 41)} - held_out
    before, after = (torch.load(path)["state_dict"] for path in (tiny["weights"], "run/detector.pth"))
    changed = {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"neck", "rpn_head", "roi_head"}
    assert "--overwrite" in cli(*command).err
    run_extract(
        data, tmp_path / "c", {"detector": "run/detector.py", "weights": "run/detector.pth"}, detect=True, limit=3
    )
    assert len(Cache(tmp_path / "c").annotations("refcoco.detections").objects)


def test_training_resumes_at_once_and_ends_where_it_would_have(cli, scenes, tiny, decoded, monkeypatch):
    def interrupted(*arguments):
        if Path("run/detector-unfinished.pth").exists():
            raise KeyboardInterrupt
        return step(*arguments)

    step, command = loop._step, ["train-detector", *flags(**tiny, data=scenes, steps=3, limit=4, device="cpu")]
    monkeypatch.setattr(loop, "_CHECKPOINT_STEPS", 2)
    with monkeypatch.context() as patch:
        patch.setattr(loop, "_step", interrupted)
        assert cli(*command, "--run", "run").code == 130
    assert "unfinished training with other settings" in cli(*command, "--run", "run", "--seed", 1).err
    decoded.clear()
    assert "Resuming at step 2" in cli(*command, "--run", "run").err
    assert len(decoded) == 2  # the last step's batch
    assert cli(*command, "--run", "whole").code == 0
    resumed, whole = (torch.load(f"{run}/detector.pth")["state_dict"] for run in ("run", "whole"))
    torch.testing.assert_close(resumed, whole)
    assert sorted(path.name for path in Path("run").iterdir()) == ["detector.pth", "detector.py", "metrics.json"]


def test_nothing_but_crowds_is_refused(cli, data, tiny):
    with edited_json(data / "refcoco/instances.json") as coco:
        coco["annotations"] = [annotation | {"iscrowd": 1} for annotation in coco["annotations"]]
    result = cli("train-detector", *flags(**tiny, data=data))
    assert result.code == 1 and "have iscrowd 1" in result.err


@pytest.mark.parametrize("name", ["detector.py", "detector.pth", "metrics.json", "detector-unfinished.pth"])
def test_a_users_own_file_is_never_replaced(cli, scenes, tiny, name):
    Path(name).write_text("mine")
    result = cli("train-detector", "--overwrite", *flags(**tiny, data=scenes, run=".", steps=1))
    assert result.code == 1 and "not written by train-detector" in result.err and Path(name).read_text() == "mine"
