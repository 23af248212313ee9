"""`--backbone`: hub models against their libraries' own output."""

import json
import math
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from hub_models import tiny_clip, tiny_dinov2, tiny_siglip, tiny_timm, tiny_transformer
from PIL import Image
from safetensors.torch import load_file, save_file
from simulated import SIM, counting
from support import edited_json
from torchvision.ops import roi_align

from roicache.cache_schema import Recipe
from roicache.extract.backbones.hub.libraries import CONVOLUTIONAL_TYPES, PATCH_TYPES
from roicache.extract.backbones.hub.spec import recorded, resolve_backbone, resolve_backbones
from roicache.runtime.device import choose_device
from roicache.runtime.errors import InputError, RecipeError

CPU = torch.device("cpu")
# The last lies in a corner that a centre crop would cut off.
BOXES = np.array([[30.4, 20.6, 140.2, 150.9], [100, 90, 103, 92], [0, 0, 256, 192], [230, 0, 256, 30]], np.float32)
OTHER_TYPES = [kind for kind in (*PATCH_TYPES, *CONVOLUTIONAL_TYPES) if kind not in ("dinov2", "siglip", "clip")]


@pytest.fixture(scope="module")
def photo(scenes):
    return Image.open(scenes / "images/1.jpg").convert("RGB")


def features(spec, *photos, device=CPU, precision="fp32"):
    backbone = spec.build(precision, device)
    with torch.inference_mode():
        output = backbone.run([backbone.resize(np.asarray(photo), BOXES) for photo in photos], {spec.tap: 3})
        return torch.cat([values for _, values in output.regions]).cpu().float()


def pooled(cells, photo):
    """torchvision's RoIAlign on [C, h, w] cells that cover the photo."""
    scale = torch.tensor([cells.shape[2] / photo.width, cells.shape[1] / photo.height] * 2)
    return roi_align(cells[None], [torch.tensor(BOXES) * scale], 3, aligned=True).permute(0, 2, 3, 1)


def crops(photo):
    return [photo.crop((*map(math.floor, box[:2]), *map(math.ceil, box[2:]))) for box in BOXES]


def processed(source, images, size):
    """The model's own processor, told to keep all of each image."""
    processor = transformers.AutoImageProcessor.from_pretrained(source)
    resized = [image.resize(size, processor.resample) for image in images]
    return processor(resized, do_resize=False, do_center_crop=False, return_tensors="pt")["pixel_values"]


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs.reshape(ours.shape), atol=2e-4 * float(theirs.abs().max()), rtol=1e-3)


@torch.no_grad()
@pytest.mark.parametrize("kind", ["dinov2", "siglip", *OTHER_TYPES])
def test_a_map_is_roi_align_on_the_patches_of_the_whole_photo(kind, photo):
    source = {"dinov2": tiny_dinov2, "siglip": tiny_siglip}.get(kind, lambda: tiny_transformer(kind))()
    spec = resolve_backbone("x", source, "map", short_side=96)
    width, height = spec.input_size(*photo.size)
    assert abs(height - 96) <= spec.stride / 2 and abs(width - 128) <= spec.stride / 2
    model = transformers.AutoModel.from_pretrained(source)
    options = {} if kind in CONVOLUTIONAL_TYPES or "dino" in kind else {"interpolate_pos_encoding": True}
    cells = getattr(model, "vision_model", model)(processed(source, [photo], (width, height)), **options)[0][0]
    if kind in PATCH_TYPES:
        leading = {"deit": 2, "dinov2_with_registers": 5, "ijepa": 0}.get(kind, 0 if "siglip" in kind else 1)
        cells = cells[leading:].T.unflatten(1, (height // spec.stride, width // spec.stride))
    ours = features(spec, photo.rotate(180), photo)
    assert_close(ours[len(BOXES) :], pooled(cells, photo))
    assert "text_tower" not in spec.source
    assert features(resolve_backbone("x", source, "crop"), photo).shape == (len(BOXES), 1, 1, len(cells))


@torch.no_grad()
@pytest.mark.parametrize("source", [tiny_siglip, tiny_clip])
@pytest.mark.parametrize("crop_size", [None, 32])
def test_a_crop_is_embedded_where_the_text_is(source, crop_size, photo):
    (spec,) = resolve_backbones([f"X={source()}"], crop_size=crop_size)
    assert (spec.tap, spec.pool, spec.source["text_tower"]) == ("x", "crop", source())
    pixels = processed(source(), crops(photo), (crop_size or 48,) * 2)
    model = transformers.AutoModel.from_pretrained(source())
    assert_close(features(spec, photo), model.get_image_features(pixels, interpolate_pos_encoding=True).pooler_output)


@torch.no_grad()
@pytest.mark.parametrize("architecture", ["test_convnext", "test_resnet", "test_vit"])
def test_timm_models(architecture, photo):
    source, options = tiny_timm(architecture), {"dynamic_img_size": True} if "vit" in architecture else {}
    model = timm.create_model(f"local-dir:{source}", pretrained=True, **options).eval()
    config = timm.data.resolve_model_data_config(model)

    def prepared(images, size):
        steps = timm.data.create_transform(**config | {"input_size": size[::-1], "crop_pct": 1, "crop_mode": "squash"})
        return torch.stack([steps(image) for image in images])

    spec = resolve_backbone("x", source)
    cells = model.forward_intermediates(
        prepared([photo], spec.input_size(*photo.size)), 1, norm=True, intermediates_only=True
    )[0][0]
    assert_close(features(spec, photo), pooled(cells, photo))
    model.reset_classifier(0)
    assert_close(features(resolve_backbone("x", source, "crop"), photo), model(prepared(crops(photo), (160, 160))))


@torch.no_grad()
def test_the_real_dinov2_with_its_own_preprocessing(photo):
    spec = resolve_backbone("dino", "hf://facebook/dinov2-small", short_side=84)
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    cells = model(processed("facebook/dinov2-small", [photo], (112, 84))).last_hidden_state[0, 1:]
    assert_close(features(spec, photo), pooled(cells.T.unflatten(1, (6, 8)), photo))
    assert spec.trained_on == "unknown" and "from the web" in spec.source["trained_on_note"]
    assert resolve_backbone("dino", "hf://facebook/dinov2-small").input_size(640, 480) == (336, 252)
    assert resolve_backbone("r", "hf://timm/resnet18.a1_in1k").trained_on == "leak-free"


@pytest.mark.parametrize("source", [tiny_dinov2, tiny_siglip, tiny_clip, tiny_timm])
def test_on_an_accelerator_a_batch_is_one_upload_and_no_wait(source, photo):
    spec = resolve_backbone("x", source())
    assert_close(features(spec, photo, device=choose_device(SIM)), features(spec, photo))
    backbone, costs = spec.build("fp32", choose_device(SIM)), []
    for size in (1, 2, 8):
        with torch.inference_mode(), counting() as counts:
            list(backbone.run([backbone.resize(np.asarray(photo), BOXES)] * size, {"x": 3}).regions)
        costs.append(counts)
    assert (costs[2].uploads, costs[2].waits, costs[2].operations) == (1, 0, costs[1].operations)


@pytest.mark.parametrize("source", [tiny_dinov2, tiny_siglip, lambda: tiny_timm("test_vit")])
def test_16_bits_agree(source, photo):
    spec = resolve_backbone("x", source())
    ours, exact = (features(spec, photo, precision=precision).flatten(1) for precision in ("bf16", "fp32"))
    assert torch.cosine_similarity(ours, exact).min() > 0.999


def test_a_strip_and_a_panorama_stay_small():
    spec = resolve_backbone("x", tiny_dinov2())
    assert spec.input_size(20_000, 1) == (252, 14) and spec.input_size(1, 1) == (70, 70)


def test_a_recipe_rebuilds_its_backbone_and_no_other():
    folder = shutil.copytree(tiny_dinov2(), Path("model"))
    spec = resolve_backbone("x", "model")
    recipe = Recipe(taps={"x": (3, 3, 32)}, model=spec.identity, source=spec.source)
    assert recorded(recipe) == spec == pickle.loads(pickle.dumps(spec))
    moved = folder.rename("moved")
    with pytest.raises(InputError, match="no folder"):
        recorded(recipe)
    assert recorded(recipe, "moved").identity == spec.identity
    with edited_json(moved / "config.json") as config:
        config["hidden_act"] = "relu"
    with pytest.raises(RecipeError, match=r"config\.json"):
        recorded(recipe, "moved")
    weights = load_file(moved / "model.safetensors")
    save_file({name: tensor + 1 for name, tensor in weights.items()}, moved / "model.safetensors")
    with pytest.raises(RecipeError, match="weights"):
        recorded(recipe, "moved")


def test_a_model_s_code_and_pickles_are_never_run(photo):
    folder = shutil.copytree(tiny_dinov2(), Path("model"))
    (folder / "trap.py").write_text("open('ran', 'w')")
    hooks = dict.fromkeys(("AutoConfig", "AutoModel", "AutoImageProcessor"), "trap.Trap")
    for name in ("config.json", "preprocessor_config.json"):
        with edited_json(folder / name) as config:
            config["auto_map"] = hooks
    assert_close(features(resolve_backbone("x", "model"), photo), features(resolve_backbone("x", tiny_dinov2()), photo))
    with edited_json(folder / "config.json") as config:
        config["model_type"] = "trap"
    with pytest.raises(InputError, match="own code is not run"):
        resolve_backbone("x", "model")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="pickle"):
        resolve_backbone("x", "model")
    assert not Path("ran").exists()


def test_bad_backbones_are_named():
    folder = shutil.copytree(tiny_dinov2(), Path("model"))
    for flags, options, message in (
        (["hf://facebook/dinov2-small"], {}, "NAME=SOURCE"),
        (["c4=model"], {}, "another meaning"),
        (["x=model", "X=other"], {}, "Two backbones"),
        (["x=facebook/dinov2-small"], {}, "written hf://"),
        (["x=model"], {"crop_size": 56}, "goes with --pool crop"),
        (["x=model"], {"crop_size": 60, "pool": "crop"}, "multiple of 14"),
    ):
        with pytest.raises(InputError, match=message):
            resolve_backbones(flags, **options)
    weights = load_file(folder / "model.safetensors")
    save_file({name: tensor for name, tensor in weights.items() if "layer.1" not in name}, folder / "model.safetensors")
    with pytest.raises(InputError, match=r"lack \d+ tensors"):
        resolve_backbone("x", "model").build("fp32", CPU)
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match="Git LFS"):
        resolve_backbone("x", "model").build("fp32", CPU)
    (folder / "config.json").write_text(json.dumps({"model_type": "vit_mae"}))
    with pytest.raises(InputError, match="of type vit_mae"):
        resolve_backbone("x", "model")


def test_loading_leaves_the_process_as_it_was(capfd):
    sources = (tiny_siglip(), tiny_timm())
    state, level = torch.get_rng_state(), transformers.logging.get_verbosity()
    for source in sources:
        resolve_backbone("x", source).build("fp32", CPU)
    assert torch.equal(state, torch.get_rng_state()) and level == transformers.logging.get_verbosity()
    assert capfd.readouterr() == ("", "")
