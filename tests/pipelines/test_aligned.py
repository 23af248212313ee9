"""The text tower against the library's whole model."""

import pytest
import torch
import transformers
from hub_models import tiny_clip, tiny_dinov2, tiny_siglip
from simulated import SIM, counting

from roicache.cache_schema import Recipe
from roicache.pipelines.text.aligned import TextTower, aligned_tap
from roicache.runtime.device import choose_device
from roicache.runtime.errors import InputError, RecipeError

CPU = torch.device("cpu")
SENTENCES = ["the red star on the left", "A dog", "big " * 100, "a dog", "é", *(f"star {'o' * n}" for n in range(20))]


@torch.no_grad()
@pytest.mark.parametrize("source", [tiny_siglip, tiny_clip, lambda: "hf://google/siglip-base-patch16-224"])
def test_sentences_are_embedded_as_the_model_was_trained(source):
    name = source().removeprefix("hf://")
    sentences = SENTENCES if name == source() else ["The man in red, left."]
    model, tokenizer = transformers.AutoModel.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    padding = {"padding": "max_length", "max_length": model.config.text_config.max_position_embeddings}
    tokens = tokenizer([text.lower() for text in sentences], truncation=True, return_tensors="pt", **padding).input_ids
    theirs = torch.nn.functional.normalize(model.get_text_features(input_ids=tokens).pooler_output)
    tower = TextTower(source(), CPU, "fp32")
    torch.testing.assert_close(tower.embed(sentences), theirs, atol=1e-5, rtol=0)
    assert tower.embed([]).shape == (0, theirs.shape[1])


def test_an_end_token_in_a_sentence_is_only_text():
    first, second = TextTower(tiny_clip(), CPU, "fp32").embed(["a </s> red star", "a </s> blue square"])
    assert first @ second < 0.999


def test_a_tap_goes_only_with_its_own_tower():
    recipe = Recipe(taps={"x": (1, 1, 32)}, model={"weights_sha256": "0"}, source={"text_tower": tiny_siglip()})
    assert aligned_tap({"c4": Recipe(taps={"c4": (1, 1, 2)}), "x": recipe}) == "x" and aligned_tap({}) is None
    with pytest.raises(RecipeError, match="not those"):
        TextTower.of(recipe, CPU)
    with pytest.raises(InputError, match="no text tower"):
        TextTower(tiny_dinov2(), CPU)


@pytest.mark.parametrize("source", [tiny_siglip, tiny_clip])
def test_on_an_accelerator(source):
    tower = TextTower(source(), choose_device(SIM), "fp32")
    tower.embed(["star"])
    with counting() as counts:
        vectors = tower.embed(SENTENCES)
    assert (counts.uploads, counts.waits) == (1, 0)
    torch.testing.assert_close(vectors.cpu(), TextTower(source(), CPU, "fp32").embed(SENTENCES), atol=1e-5, rtol=0)
