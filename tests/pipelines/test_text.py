"""Words, word pieces and the text encoder."""

import json
import subprocess

import numpy as np
import pytest
import torch
from support import snapshot

from benchmarks.releases import FORMAT_3, released_python
from roicache import Run
from roicache.models.text_encoder import frozen_bert
from roicache.pipelines.referring.evaluate import evaluate_refcoco
from roicache.pipelines.referring.train import train_mattnet
from roicache.pipelines.settings import TEXT_ENCODER, MAttNetSettings, RefCOCOEvalSettings
from roicache.pipelines.text import encoder
from roicache.pipelines.text.words import words

DIFFERENT = [
    ("लड़का", "लड़की"),
    ("लड़के", "लड़क"),
    ("左边的男人", "左边的女人"),
    ("ผู้ชาย", "ผู้หญิง"),
    ("ข้าว", "ขาว"),
    ("かき", "かぎ"),
    ("má", "mà"),
    ("мой", "мои"),
    ("남자", "여자"),
]
ODD = ["the Café's लड़की", "左边的男人 red", "xylophonist٩z of " + "a" * 50, "?", "left circle " * 20]
_RELEASED = """
import json, sys, numpy as np
from roicache.cache_schema import Recipe, write_features
from roicache.extract.datasets import read_dataset
from roicache.pipelines.referring.evaluate import evaluate_refcoco
from roicache.pipelines.referring.train import train_mattnet
from roicache.pipelines.settings import MAttNetSettings, RefCOCOEvalSettings
dataset, odd, random = read_dataset("refcoco", sys.argv[1]), json.loads(sys.argv[2]), np.random.default_rng(0)
dataset.expressions.text[np.flatnonzero(dataset.expressions.split == "val")[: len(odd)]] = odd
shapes = {"c3": (4, 4, 6), "c4": (4, 4, 10)}
features = lambda path, objects: {tap: random.random((len(objects), *shape)) for tap, shape in shapes.items()}
write_features("cache", dataset, features, Recipe(taps=shapes))
for preset in ("paper", "plus"):
    train_mattnet(MAttNetSettings(cache="cache", run=preset, preset=preset, steps=3, width=16, precision="fp32"))
    evaluate_refcoco(RefCOCOEvalSettings(run=preset, precision="fp32"))
"""


@pytest.fixture(scope="module")
def bert():
    return encoder.load_pretrained(frozen_bert(encoder.encoder_config(TEXT_ENCODER)), TEXT_ENCODER)


@pytest.fixture(scope="module")
def tokenizer():
    return encoder.PieceTokenizer(encoder.encoder_vocabulary(TEXT_ENCODER), encoder.ENCODER_MAX_TOKENS)


def vectors_of(bert, tokenizer, texts):
    return encoder.WordVectors(bert, tokenizer, texts, tokenizer.encode(texts), 384, torch.device("cpu"), "fp32")


def test_words_in_any_script():
    assert words("The man's RED_hat, 2nd!") == ["the", "man", "s", "red", "hat", "2nd"]
    assert words("बाईं ओर का लड़का।") == ["बाईं", "ओर", "का", "लड़का"]
    assert words("左边的T恤。") == ["左", "边", "的", "t", "恤"] and words("ผู้ชาย") == ["ผู้", "ช", "า", "ย"]
    assert words("Cafe\u0301 \uff52ed") == words("café red") == ["café", "red"]
    assert all(words(one) != words(other) for one, other in DIFFERENT)


def test_the_encoder_knows_synonyms_and_keeps_apart_what_it_cannot_spell(bert):
    lady, woman, hydrant, again = encoder.name_vectors(TEXT_ENCODER, ["lady", "woman", "fire hydrant", "Lady!"], bert)
    assert lady @ woman > lady @ hydrant + 0.3 and lady @ again > 0.9999
    one, other = (encoder.name_vectors(TEXT_ENCODER, names, bert) for names in zip(*DIFFERENT))
    assert (one * other).sum(dim=1).max() < 0.999


def test_word_vectors_are_the_librarys_own_and_computed_once(bert, tokenizer, monkeypatch):
    from transformers import AutoModel, AutoTokenizer

    texts = ["red", "the xylophonist on the left", "man in a hat", "zebra", "second giraffe from the far right side"]
    inputs = AutoTokenizer.from_pretrained(TEXT_ENCODER)(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        wanted = AutoModel.from_pretrained(TEXT_ENCODER)(**inputs).last_hidden_state[inputs["attention_mask"] > 0]
    monkeypatch.setattr(encoder, "_BLOCK_SENTENCES", 2)
    vectors, places, calls = vectors_of(bert, tokenizer, texts), np.arange(len(wanted))[::-1], []
    with bert.register_forward_hook(lambda module, inputs, output: calls.append(len(inputs[0]))):
        vectors.take(np.array([0]))
        assert sum(calls) == 2  # only the first block
        for _ in range(2):
            torch.testing.assert_close(vectors.take(places), wanted.flip(0), atol=1e-4, rtol=0)
        assert sum(calls) == len(texts)
    monkeypatch.setattr(encoder, "_TABLE_BYTES", 384 * 4 * 15)  # room for the first block alone
    torch.testing.assert_close(vectors_of(bert, tokenizer, texts).take(places), wanted.flip(0), atol=1e-4, rtol=0)


def test_attention_is_shown_on_whole_words(tokenizer):
    assert len(tokenizer.encode(["red hydrant"]).number) == 5  # [CLS] red hydra ##nt [SEP]
    shown, shares = tokenizer.by_word("red hydrant", np.array([[0.4, 0.1, 0.1, 0.2, 0.2, 0]]))
    assert shown == ["red", "hydrant"] and shares[0] == pytest.approx([0.25, 0.75])


def test_a_new_plus_run_leaves_its_cache_alone_and_needs_no_hub(scene_cache, monkeypatch):
    before = snapshot(scene_cache)
    train_mattnet(MAttNetSettings(cache=scene_cache, run="plus", preset="plus", steps=3, width=16, precision="bf16"))
    monkeypatch.setattr(encoder, "hub_file", None)
    assert evaluate_refcoco(RefCOCOEvalSettings(run="plus"))[0]["total"] == 24
    assert snapshot(scene_cache) == before


def test_runs_of_format_1_give_the_answers_of_their_own_release_without_a_hub(scenes, monkeypatch):
    if not (python := released_python(FORMAT_3, "release")):
        pytest.skip("the git history is not here")
    subprocess.run([*python, "-c", _RELEASED, scenes, json.dumps(ODD)], check=True)
    monkeypatch.setattr(encoder, "hub_file", None)
    for preset in ("paper", "plus"):
        theirs = Run(preset).read_lines("predictions.jsonl")
        evaluate_refcoco(RefCOCOEvalSettings(run=preset, precision="fp32"))
        ours = Run(preset).read_lines("predictions.jsonl")
        assert Run(preset).record.format == 1 and set(ODD) < {line["sentence"] for line in ours}
        assert [line["box"] for line in ours] == [line["box"] for line in theirs]
        np.testing.assert_allclose(*([line["score"] for line in lines] for lines in (ours, theirs)), atol=3e-4)
