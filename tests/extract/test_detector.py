import os
import pickle
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from networks import exact_network
from PIL import Image
from support import SAMPLES, flags, needs_samples, run_extract, serve, set_features

from benchmarks.seeded import TINY_CONFIG, stock_model, write_seeded_weights
from benchmarks.stock import stock_detections, stock_features
from roicache.cache_schema import Cache, InputError, Recipe, boxes
from roicache.cache_schema.masks import decode_mask
from roicache.cache_schema.pixels import load_pixels
from roicache.cache_schema.summary import summarise
from roicache.extract.backbones.rcnn import catalog
from roicache.extract.backbones.rcnn.network import build_model
from roicache.extract.backbones.rcnn.spec import recorded, resolve
from roicache.extract.settings import DetectorSettings
from roicache.extract.workers import probing
from roicache.extract.workers.device_loop import DeviceLoop

CPU = torch.device("cpu")
BOXES = np.float32([[10, 20, 120, 150], [0, 0, 256, 192], [200.5, 7.25, 203, 190]])
FEW = ("model.test_cfg.rpn.max_per_img=24", "model.test_cfg.rcnn.max_per_img=8", "model.test_cfg.rcnn.score_thr=0.01")


def cosines(a, b):
    return torch.cosine_similarity(*(torch.as_tensor(x).flatten(1).float() for x in (a, b)))


def assert_same_detections(ours, theirs):
    found = ours.detections
    assert found.category.tolist() == theirs.labels.tolist()
    np.testing.assert_allclose(found.score, theirs.scores, atol=1e-4)
    np.testing.assert_allclose(ours.boxes[found.region], boxes.clip(theirs.bboxes.numpy(), (256, 192)), atol=0.01)
    if "masks" in theirs and len(found):
        masks = np.stack([decode_mask(mask, np.array([256, 192])) for mask in found.mask])
        assert masks.any() and (masks != theirs.masks.numpy()).sum() <= 2  # a pixel can sit on the threshold


@pytest.mark.parametrize(
    ("name", "taps"),
    [
        ("mask-rcnn-r50-c4", ["c3", "c4", "roi512"]),
        ("mask-rcnn-r50-fpn", ["c3", "c4"]),
        ("faster-rcnn-vgg16", ["roi512"]),
    ],
)
def test_fp32_features_detections_and_masks_equal_mmdetections(name, taps, scenes, tmp_path):
    write_seeded_weights(name, tmp_path / "w.pth")
    spec = resolve(DetectorSettings(detector=name, weights=str(tmp_path / "w.pth"), short_side=150, override=FEW))
    loop, stock, path = DeviceLoop(CPU), build_model(spec), scenes / "images/1.jpg"
    ours = loop.photo([exact_network(loop, spec, taps)], load_pixels(path), BOXES, detect=True)
    # All boxes, the detections' too: their features are pooled at the final box.
    for tap, theirs in stock_features(stock, spec, path, ours.boxes, taps).items():
        assert np.abs(ours.taps[tap] - theirs).max() < 1e-4 * np.abs(theirs).max()

    stock.cfg = catalog.load_config(name, FEW)
    catalog.resize_step(stock.cfg)["scale"] = tuple(spec.resize["scale"])
    assert len(ours.detections) == 8
    assert_same_detections(ours, stock_detections(stock, path))


@needs_samples
@pytest.mark.parametrize(
    ("dataset", "folder", "limits"), [("refcoco", "refcoco-masks", 165_000), ("vg", "vg-photos", 12_000)]
)
def test_default_features_on_real_photos(dataset, folder, limits, tmp_path):
    run_extract(SAMPLES / folder, tmp_path / "c", {}, dataset, limit=3, precision="auto")
    cache = Cache(tmp_path / "c")
    taps, annotations = cache.region_taps, cache.annotations(dataset)
    spec = recorded(cache.recipes[taps[0]])
    stock, found = build_model(spec), []
    for image_id, file in zip(annotations.images.id, annotations.images.file):
        if len(objects := annotations.objects_of(image_id)):
            theirs = stock_features(stock, spec, SAMPLES / folder / file, objects.box, taps)
            found.append(torch.stack([cosines(cache.read(tap, objects.region), theirs[tap]) for tap in taps]))
    assert torch.cat(found, dim=1).mean(dim=1).min() >= 0.999
    assert sum(summarise(cache)["tap_bytes"][tap] for tap in taps) / len(cache) <= limits
    assert spec.trained_on == "leak-free"


def test_a_hub_trunk_gives_what_torchvision_gives(scenes):
    import torchvision
    from safetensors.torch import load_file

    from roicache.extract.backbones.rcnn.weights import locate

    spec = resolve(DetectorSettings(detector="faster-rcnn-r50-c4", short_side=192))
    loop, pixels = DeviceLoop(CPU), load_pixels(scenes / "images/1.jpg")
    ours = loop.photo([exact_network(loop, spec, ["map"])], pixels, BOXES[:0])
    with pytest.raises(InputError, match="heads are untrained"):
        loop.photo([exact_network(loop, spec, [])], pixels, BOXES, detect=True)
    resnet = torchvision.models.resnet50().eval()
    resnet.load_state_dict(load_file(locate(spec.source["weights"])))
    scaled = (torch.tensor(pixels) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    theirs = torch.nn.Sequential(*list(resnet.children())[:6])(scaled.permute(2, 0, 1)[None])
    np.testing.assert_allclose(ours.map.values, theirs[0].detach().permute(1, 2, 0), atol=1e-3)


def test_16_bits_detect_and_are_dropped_for_weights_that_they_do_not_suit(
    onednn_bf16, scenes, tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr(probing, "fastest_precision", lambda device: "bf16")
    for name, threshold in (("bf16", probing.MIN_COSINE), ("fp32", 1.0)):
        monkeypatch.setattr(probing, "MIN_COSINE", threshold)
        run_extract(scenes, tmp_path / name, tiny, limit=3, precision="auto", detect=True)
        assert Cache(tmp_path / name).recipes["c4"].precision == name
        assert len(Cache(tmp_path / name).annotations("refcoco.detections").objects) == 36
    assert cosines(set_features(tmp_path / "bf16"), set_features(tmp_path / "fp32")).mean() > 0.999
    assert any(call.args[0].dtype == torch.bfloat16 for call in onednn_bf16.call_args_list)


def tiny_with(folder, changes):
    """The tiny detector with more lines in its config."""
    (folder / "tiny.py").write_text(TINY_CONFIG)
    (folder / "changed.py").write_text(f'_base_ = "tiny.py"\n{changes}')
    write_seeded_weights(str(folder / "changed.py"), folder / "changed.pth")
    return {"detector": str(folder / "changed.py"), "weights": str(folder / "changed.pth")}


def test_a_backbone_that_raises_in_16_bits_runs_in_fp32(cli, scenes, tmp_path):
    swin = 'type="SwinTransformer", embed_dims=4, depths=[2, 1, 1, 1], num_heads=[1, 1, 1, 1], window_size=3'
    settings = tiny_with(tmp_path, f"model = dict(backbone=dict(_delete_=True, {swin}))")
    result = cli("extract", *flags(**settings, data=scenes, cache="c", limit=2, precision="bf16"))
    assert result.code == 0 and "fails in bf16" in result.err, result.err
    assert Cache("c").recipes["c4"].precision == "fp32" and set_features("c").any()


@pytest.mark.parametrize(
    "changes",
    [
        'roi_head=dict(type="PISARoIHead")',
        "rpn_head=dict(bbox_coder=dict(add_ctr_clamp=True, ctr_clamp=1))",
        'neck=dict(norm_cfg=dict(type="BN")), test_cfg=dict(rpn=dict(min_bbox_size=1e4))',
        "roi_head=dict(mask_head=dict(class_agnostic=True), bbox_head=dict(reg_class_agnostic=True))",
    ],
    ids=["own head", "own proposals", "no proposals", "one class"],
)
def test_unusual_heads_detect_as_in_mmdetection(changes, scenes, tmp_path):
    settings, path = tiny_with(tmp_path, f"model = dict({changes})"), scenes / "images/1.jpg"
    norm = ("model.neck.norm_cfg.type=MMSyncBN",) * ("norm_cfg" in changes)
    spec, loop = resolve(DetectorSettings(**settings, override=norm)), DeviceLoop(CPU)
    ours, stock = loop.photo([exact_network(loop, spec, ["c3"])], load_pixels(path), BOXES, True), build_model(spec)
    stock.cfg = catalog.load_config(settings["detector"], ())
    assert len(ours.detections) == (0 if norm else 12)
    assert_same_detections(ours, stock_detections(stock, path))


@pytest.mark.parametrize(
    ("meta", "dataset", "count", "expected"),
    [
        ({"dataset_meta": {"CLASSES": ("A", "b")}}, "", 2, ["a", "b"]),
        ({"CLASSES": ("a", "b")}, "", 2, ["a", "b"]),
        ({"CLASSES": "person"}, "", 1, ["person"]),
        ({}, "", 80, ["person", "bicycle"]),
        ({}, 'metainfo=dict(classes=("c", "d"))', 2, ["c", "d"]),
        ({}, 'type="VOCDataset"', 20, ["aeroplane", "bicycle"]),
        ({}, "", 2, ["class 0", "class 1"]),
    ],
)
def test_class_names_are_found_wherever_mmdetection_keeps_them(meta, dataset, count, expected, tiny, tmp_path):
    config = f'_base_ = "{tiny["detector"]}"\ntest_dataloader = dict(dataset=dict({dataset}))\n'
    (tmp_path / "named.py").write_text(config + f"model = dict(roi_head=dict(bbox_head=dict(num_classes={count})))")
    torch.save({**torch.load(tiny["weights"]), "meta": meta}, "named.pth")
    spec = resolve(DetectorSettings(detector="named.py", weights="named.pth"))
    again = recorded(Recipe(taps={"c3": (7, 7, 16)}, model=spec.identity, source=spec.source))
    assert spec.class_names[:2] == expected and again.class_names == spec.class_names


@pytest.mark.parametrize(
    "name",
    ["mask-rcnn_swin-t-p4-w7_fpn_1x_coco", "faster-rcnn_r101_fpn_gn-ws-all_1x_coco", "mask-rcnn_r50_fpn_albu-1x_coco"],
)
def test_every_family_of_the_zoo_is_known(name):
    assert catalog.load_config(name, ()).model.roi_head
    assert catalog.weights_source(name, None).startswith("https://download.openmmlab.com/")
    with pytest.raises(InputError, match=f"Did you mean '{name}'"):
        catalog.load_config(name[:-1], ())


def test_the_bridge_stands_in_for_a_broken_mmcv_and_leaves_mmengine_as_it_was(tiny, tmp_path):
    """As under Python 3.14, after an upgrade of PyTorch beside a compiled mmcv."""
    (tmp_path / "_ext.py").write_text('raise ImportError("undefined symbol: _ZN3c104cuda")')
    program = f"""
import mmcv, pkgutil, torch
mmcv.__path__.insert(0, {str(tmp_path)!r})
vars(pkgutil).pop("find_loader", None)
from mmengine import DefaultScope, MMLogger
from mmengine.model import revert_sync_batchnorm
from roicache.extract.backbones.rcnn.spec import DetectorSettings, resolve
logger, scope = MMLogger.get_instance("mine", log_level="INFO"), DefaultScope.get_instance("mine", scope_name="mmseg")
backbone = resolve(DetectorSettings(**{tiny!r})).build("fp32", torch.device("cpu"))
assert len(backbone.detect([backbone.blank()], {{}}).detected[0].detections)
assert MMLogger.get_current_instance() is logger and logger.level < 40 and DefaultScope.get_current_instance() is scope
revert_sync_batchnorm(torch.nn.ReLU())
mmcv.ops.soft_nms(torch.ones(1, 4), torch.ones(1))
"""
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "`softnms`, and those do not load (undefined symbol" in error, error


def test_zoo_weights_come_from_the_metafiles_and_load_from_a_url(scenes, tiny, tmp_path, monkeypatch):
    from mmengine.logging import HistoryBuffer

    assert "/mask_rcnn_r50_fpn_1x_coco/" in catalog.weights_source("mask-rcnn-r50-fpn", "zoo")
    assert "caffe_c4" in catalog.weights_source("faster-rcnn-r50-c4", "zoo")
    for name in ("faster-rcnn-vgg16", "mask-rcnn-r50-c4", "faster-rcnn-r101-c4"):
        with pytest.raises(InputError, match="zoo has no weights"):
            catalog.weights_source(name, "zoo")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    logs = {"log_scalars": {"loss": HistoryBuffer([0.5], [1])}, "runtime_info": {"best": np.float64(1)}}
    torch.save({**torch.load(tiny["weights"]), "message_hub": logs}, tmp_path / "tiny_1x_coco_2020-ab12.pth")
    with serve(tmp_path) as url:
        run_extract(scenes, tmp_path / "c", tiny, weights=f"{url}/tiny_1x_coco_2020-ab12.pth", limit=2)
        with pytest.raises(InputError, match="HTTP 404"):
            resolve(DetectorSettings(detector=tiny["detector"], weights=f"{url}/gone.pth"))
    assert Cache(tmp_path / "c").recipes["c4"].trained_on == "COCO"


@pytest.mark.parametrize("name", catalog.BUILT_INS)
def test_every_built_in_builds(name):
    with torch.device("meta"):
        assert stock_model(name).roi_head.with_mask == name.startswith("mask")


def test_bad_detectors_and_weights_name_their_cause(cli, scenes, tiny, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    content = torch.load(tiny["weights"])
    torch.save({**content, "meta": {"cfg": "backbone=dict(style='caffe')"}}, "caffe.pth")
    torch.save({**content, "extra": Trap()}, "trap.pth")
    (tmp_path / "raw.pth").write_bytes(pickle.dumps(Trap()))
    del content["state_dict"]["rpn_head.rpn_cls.bias"]
    content["state_dict"]["backbone.conv1.weight"] = torch.zeros(1)
    torch.save(content, "partial.pth")
    (tmp_path / "retina.py").write_text('_base_ = "mmdet::retinanet/retinanet_r50_fpn_1x_coco.py"')
    for settings, message in [
        ({"weights": "partial.pth"}, "1 missing (rpn_head.rpn_cls.bias); 1 of another shape (backbone.conv1.weight)"),
        ({"weights": "caffe.pth"}, "caffe-style"),
        ({"weights": "trap.pth"}, "could run code"),
        ({"weights": "raw.pth"}, "raw.pth"),
        ({"weights": "absent.pth"}, "do not exist"),
        ({"detector": "retina.py"}, "one-stage"),
        ({"detector": "faster-rcnn-r50-c5"}, "Did you mean 'faster-rcnn-r50-c4'"),
        ({"override": "model.test_cfg.rcnn.nms.type=soft_nms"}, "compiled op `softnms`"),
        ({"override": "model.tset_cfg=1"}, "a key that the config has"),
    ]:
        result = cli("extract", "--detect", *flags(**{**tiny, "data": scenes, "cache": "c", "limit": 2, **settings}))
        assert result.code == 1 and message in result.err, result.err
        assert not list(tmp_path.glob("c/*"))
    assert not (tmp_path / "ran").exists()


def test_features_do_not_depend_on_batch_mates(data, tiny, tmp_path):
    for number, size in ((2, (256, 180)), (3, (260, 400))):  # one shares image 1's padded size, one does not
        Image.open(data / f"images/{number}.jpg").resize(size).save(data / f"images/{number}.jpg")
    run_extract(data, tmp_path / "together", tiny, mantissa_bits=0, limit=8)
    run_extract(data, tmp_path / "alone", tiny, mantissa_bits=0, limit=8, part_images=1)
    np.testing.assert_allclose(set_features(tmp_path / "together"), set_features(tmp_path / "alone"), atol=1e-4)


@pytest.mark.parametrize(("spread", "passes"), [(200, 1), (2, 2)])
def test_trying_the_best_candidates_first_changes_no_detection(spread, passes):
    """Boxes that nearly coincide leave too few of the best, so that all candidates are needed."""
    with torch.device("meta"):
        head = stock_model("mask-rcnn-r50-fpn").roi_head.bbox_head
    from mmengine import ConfigDict

    from roicache.extract.backbones.rcnn.detection import best_instances

    torch.manual_seed(0)
    corner, logits = torch.rand(300, 2) * spread, torch.randn(300, 81) + 8 * (torch.arange(81) == 3)
    rois, deltas = torch.cat([torch.zeros(300, 1), corner, corner + 40], dim=1), torch.zeros(300, 320)
    meta = {"img_shape": (256, 256)}
    config = ConfigDict(score_thr=0.0, nms={"type": "nms", "iou_threshold": 0.5}, max_per_img=10)
    (theirs,) = head.predict_by_feat([rois], [logits], [deltas], [meta], config)
    head.predict_by_feat = Mock(wraps=head.predict_by_feat)
    ours = best_instances(head, config, rois[:, 1:].numpy(), logits, deltas, meta)
    assert (head.predict_by_feat.call_count, len(ours.boxes)) == (passes, 10)
    for mine, name in ((ours.boxes, "bboxes"), (ours.scores, "scores"), (ours.labels, "labels")):
        assert mine.tolist() == theirs[name].tolist()
