"""Tiny seeded stand-ins for hub models. Each is saved once a process, and its function returns the folder."""

import atexit
import functools
import json
import shutil
import tempfile
from pathlib import Path

import torch

from roicache.extract.datasets.scenes import SHAPES
from roicache.runtime.pretrained import Pretrained

WIDTH = 32
_LAYERS = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
_WORDS = "a the of on in to is left right top bottom middle small large big red green blue yellow one thing".split()
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


@functools.cache
def _home():
    atexit.register(shutil.rmtree, home := tempfile.mkdtemp(prefix="roicache-hub-"), ignore_errors=True)
    return Path(home)


def _saved(write):
    @functools.cache
    def source(*arguments):
        folder = _home() / "-".join([write.__name__.removeprefix("tiny_"), *arguments])
        folder.mkdir(exist_ok=True)
        with Pretrained(str(folder), folder).loading():
            torch.manual_seed(0)
            write(folder, *arguments)
        return str(folder)

    return source


def _save(folder, model, processor, **preprocessing):
    model.save_pretrained(folder)
    settings = {"image_processor_type": processor, "resample": 3, **preprocessing}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))


def _save_tokenizer(folder):
    """Whole words of the generated scenes, and letters for the rest. Returns the settings of a tower that fits."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    letters = "abcdefghijklmnopqrstuvwxyz"
    pieces = dict.fromkeys(["<unk>", "</s>", *_WORDS, *SHAPES, *letters, *(f"##{letter}" for letter in letters)])
    tokenizer = Tokenizer(models.WordPiece({piece: row for row, piece in enumerate(pieces)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    special = {"unk_token": "<unk>", "eos_token": "</s>", "pad_token": "</s>", "model_input_names": ["input_ids"]}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    return {**_LAYERS, **ids, "vocab_size": len(pieces), "max_position_embeddings": 24}


@_saved
def tiny_dinov2(folder):
    from transformers import Dinov2Config, Dinov2Model

    model = Dinov2Model(Dinov2Config(**_LAYERS, patch_size=14, image_size=70, initializer_range=0.1))
    sizes = {"size": {"shortest_edge": 64}, "crop_size": {"height": 56, "width": 56}}
    _save(folder, model, "BitImageProcessor", **sizes, **_IMAGENET)


@_saved
def tiny_transformer(folder, kind):
    """A vision model of any of transformers' types, as a classifier where the type has one."""
    import transformers

    stages = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, WIDTH], "depths": [1] * 4, "groups_width": 8}
    sizes = stages if kind.endswith(("net", "next", "nextv2")) else {**_LAYERS, "image_size": 64, "patch_size": 16}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    is_classifier = kind in ("vit", "convnext", "resnet")
    model = (transformers.AutoModelForImageClassification if is_classifier else transformers.AutoModel).from_config(
        config
    )
    _save(folder, model, "ViTImageProcessor", size=64)


@_saved
def tiny_siglip(folder):
    from transformers import SiglipConfig, SiglipModel

    config = SiglipConfig(text_config=_save_tokenizer(folder), vision_config={**_LAYERS, "image_size": 48})
    _save(folder, SiglipModel(config), "SiglipImageProcessor", size={"height": 48, "width": 48})


@_saved
def tiny_clip(folder):
    from transformers import CLIPConfig, CLIPModel

    vision = {**_LAYERS, "image_size": 48, "patch_size": 16}
    model = CLIPModel(CLIPConfig(text_config=_save_tokenizer(folder), vision_config=vision, projection_dim=WIDTH))
    _save(folder, model, "CLIPImageProcessor", size={"shortest_edge": 48}, crop_size={"height": 48, "width": 48})


@_saved
def tiny_detr(folder):
    """Finds up to 12 boxes that differ from each other and from photo to photo, of the generated scenes' classes."""
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    trunk = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    labels = dict(enumerate(SHAPES))
    model = DetrForObjectDetection(
        DetrConfig(backbone_config=trunk, d_model=WIDTH, num_queries=12, id2label=labels, init_std=0.3, **halves)
    )
    with torch.no_grad():
        # Untrained queries would all give one box. Make each attend to cells of its own.
        model.model.query_position_embeddings.weight.normal_(std=4)
        model.model.input_projection.weight.mul_(30)
        model.class_labels_classifier.bias[-1] = -10  # "no object"
        model.bbox_predictor.layers[-1].weight[:2].mul_(3)
        model.bbox_predictor.layers[-1].weight[2:].mul_(0.3)
        model.bbox_predictor.layers[-1].bias.copy_(torch.tensor([0, 1.5, -0.8, -0.6]))
    sizes = {"size": {"shortest_edge": 64, "longest_edge": 128}, "resample": 2}
    _save(folder, model, "DetrImageProcessor", **sizes, **_IMAGENET)


@_saved
def tiny_timm(folder, architecture="test_convnext"):
    """Also test_resnet and test_vit, which timm keeps for tests."""
    import timm
    from timm.models._hub import save_for_hf

    save_for_hf(timm.create_model(architecture, num_classes=3), folder, safe_serialization=True)
