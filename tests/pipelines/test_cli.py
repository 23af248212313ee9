import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from support import REPOSITORY, flags, run_extract

from roicache.pipelines.cli import cli as group


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_help_has_examples_and_imports_nothing_heavy(cli):
    for name in group.commands:
        assert f"roicache {name}" in cli(name, "--help").out.partition("Examples:")[2]
    assert "Did you mean" in cli("extrat").err
    assert (
        python("import sys, roicache.pipelines.cli; print({'numpy', 'torch'} & set(sys.modules))").stdout == "set()\n"
    )


def test_make_passes_values_as_text_and_knows_every_command(monkeypatch):
    for inherited in ("MAKEFLAGS", "ARGS"):  # from `make test`
        monkeypatch.delenv(inherited, raising=False)

    def make(*arguments):
        return subprocess.run(
            ["make", "-s", "-C", REPOSITORY, "READY=", *arguments], capture_output=True, text=True
        ).stdout

    Path("roicache").write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
    Path("roicache").chmod(0o755)
    sentence = """the man's  "$(shell echo 1)" `echo 2`; $HOME"""
    printed = make(f"BIN={Path.cwd()}", "ground", "IMAGE=my photo.jpg", f"TEXT={sentence}", "RUN=r", "ARGS=--out o.png")
    assert printed.splitlines() == ["ground", "my photo.jpg", sentence, "--run", "r", "--out", "o.png"]
    assert all(name in make("help") and make(f"BIN={Path.cwd()}", name) == f"{name}\n" for name in group.commands)


def test_without_the_extract_extra_training_works_and_extract_says_what_to_install(scene_cache, scenes):
    shutil.copytree(scene_cache, "copy")
    result = python(f"""
import sys
extras = "mmdet mmcv mmengine torchvision cv2 numba dask distributed h5py lmdb timm pybase64 zarr pandas requests"
sys.modules.update(dict.fromkeys(extras.split()))
from roicache.pipelines.cli import main
main("train-mattnet --cache copy --steps 1 --width 8".split())
main("train-sta --cache copy --steps 1 --pretrain-steps 1 --hidden 8 --limit 10".split())
main(["extract", "--data", {str(scenes)!r}])
""")
    assert "accuracy" in result.stdout and "R@50" in result.stdout
    assert result.returncode == 1 and "pip install '.[" in result.stderr and "Traceback" not in result.stderr


def test_flags_win_over_a_config_file_and_a_runs_config_repeats_it(cli, scene_cache):
    Path("a.toml").write_text(
        f'cache = "{scene_cache}"\nsteps = 1\nwidth = 8\nbatch-images = 2\nrelation = false', "utf-8-sig"
    )
    assert cli("train-mattnet", "--config", "a.toml", "--steps", 2).code == 0
    saved = json.loads(Path("runs/mattnet/config.json").read_text())["settings"]
    assert [saved[key] for key in ("steps", "batch_images", "relation", "learning_rate")] == [2, 2, False, 4e-4]
    assert "already trained" in cli("train-mattnet", "--config", "runs/mattnet/config.json").err
    for text, message in (("stpes = 1", "Did you mean 'steps'"), ("steps = 1.5", "--steps"), ("steps =", "TOML")):
        Path("a.toml").write_text(text)
        assert message in cli("train-mattnet", "--config", "a.toml").err


def test_a_command_builds_what_it_lacks_in_the_default_places(cli, scenes, tiny):
    assert "make fetch DATASET=vg" in cli("eval-sta").err
    assert cli("extract", *flags(**tiny, data=scenes, limit=10, taps="c3,c4,roi512")).code == 0
    result = cli(
        "train-sta", "--cache", "caches/refcoco", *flags(data=scenes, limit=10, steps=1, pretrain_steps=1, hidden=4)
    )
    assert result.code == 0 and "is extracted first" in result.err and "Nothing to compute" in result.err
    summary = json.loads(cli("info", "--json").out)
    assert summary["regions"] == 40 and summary["sets"]["vg"]["relationships"] == 40
    assert "40 regions" in cli("info").out and "is whole" in cli("verify").out
    assert json.loads(cli("eval-sta", "--json").out) == json.loads(Path("runs/sta/metrics.json").read_text())


def test_own_data_goes_through_the_same_commands(cli, data, tiny):
    objects = json.loads(Path(shutil.copy(data / "refcoco/instances.json", data)).read_text())["annotations"]
    split = ["train", "train", "test"]
    files = {
        "expressions": [
            {"annotation_id": row["id"], "text": "this", "split": split[row["image_id"] % 3]} for row in objects[:48]
        ],
        "relationships": [
            {"subject_id": 4 * n, "predicate": "by", "object_id": 4 * n + 1, "split": split[n % 3]}
            for n in range(1, 13)
        ],
    }
    for name, rows in files.items():
        (data / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run_extract(data, "caches/custom", tiny, "custom")
    assert "/16" in cli("train-mattnet", "--steps", 1, "--width", 8).out
    assert "4/4" in cli("train-sta", "--steps", 1, "--pretrain-steps", 1, "--hidden", 4).out


def test_every_folder_is_packaged():
    listed = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["setuptools"]
    tops = [REPOSITORY / folder for name, folder in listed["package-dir"].items() if name != "roicache"]
    folders = [path.parent.relative_to(REPOSITORY) for top in tops for path in top.rglob("__init__.py")]
    assert {"roicache", *(".".join(["roicache", *folder.parts]) for folder in folders)} == set(listed["packages"])


def test_the_library_leaves_the_process_as_it_was(scenes, tiny):
    result = python(f"""
import gc, logging, os, warnings
import torch
def state():
    ours = [each for each in warnings.filters if each[0] == "ignore" and not any(each[1::2]) and each[2] is Warning]
    return dict(os.environ), torch.get_num_threads(), ours, gc.get_threshold(), logging.root.level, torch.initial_seed()
import cv2, distributed, numba, torch._dynamo  # what these do on import is theirs
before = state()
import roicache, roicache.runtime.memory
roicache.runtime.memory.keep_freed_memory = None
for name in roicache.__all__:
    getattr(roicache, name)
from roicache.extract.extraction import extract
from roicache.extract.settings import ExtractSettings
from roicache.pipelines.referring.train import train_mattnet
from roicache.pipelines.settings import MAttNetSettings
extract(ExtractSettings(data={str(scenes)!r}, limit=10, **{tiny!r}))
train_mattnet(MAttNetSettings(steps=1, width=8, seed=3))
after = state()
print([(a.items() ^ b.items() if isinstance(a, dict) else (a, b)) for a, b in zip(before, after) if a != b])
""")
    assert result.stdout == "[]\n", result.stderr
