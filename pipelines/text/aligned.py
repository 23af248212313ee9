"""The text tower of SigLIP or CLIP: sentences in the space of a text-aligned tap."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from roicache.cache_schema.recipe import Recipe
from roicache.runtime.device import DTYPES, mixed_precision
from roicache.runtime.errors import InputError
from roicache.runtime.pretrained import ALIGNED_TYPES, TEXT_TOWER, WEIGHTS_HASH, Pretrained
from roicache.runtime.terminal import progress
from roicache.runtime.transfers import upload

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_CPU_BATCH, _DEVICE_BATCH = 16, 512
_MAX_CHARACTERS = 2000  # far more than a tower's tokens hold


class HasRecipes(Protocol):
    @property
    def recipes(self) -> Mapping[str, Recipe]: ...


def aligned_tap(cache: HasRecipes | Mapping[str, Recipe]) -> str | None:
    """The first tap of a cache, a run or their recipes whose vectors can be compared with sentences."""
    recipes = cache if isinstance(cache, Mapping) else cache.recipes
    return next((tap for tap, recipe in recipes.items() if recipe.source.get(TEXT_TOWER)), None)


class TextTower:
    """Only the text half of the model is loaded, and only once there is something to embed."""

    def __init__(self, source: str, device: torch.device, precision: str = "auto") -> None:
        self.pretrained, self.device = Pretrained.locate(source), device
        self.precision = mixed_precision(device, precision)
        self._kind = self.pretrained.settings("config.json").get("model_type")
        if self._kind not in ALIGNED_TYPES:
            raise InputError(f"{source} has no text tower: it is of type {self._kind}, not siglip or clip.")

    @classmethod
    def of(cls, recipe: Recipe, device: torch.device, precision: str = "auto") -> "TextTower":
        """The tower that goes with a tap's recipe."""
        tower = cls(str(recipe.source[TEXT_TOWER]), device, precision)
        if WEIGHTS_HASH in recipe.model:  # features that a user wrote may not say
            tower.pretrained.require_weights(recipe.model[WEIGHTS_HASH])
        return tower

    @property
    def width(self) -> int:
        config = self.pretrained.config()
        return int(config.projection_dim if self._kind == "clip" else config.text_config.projection_size)

    def embed(self, texts: Sequence[str]) -> Tensor:
        """[N, C] float32 vectors of unit length, on the device."""
        if not len(texts):
            return torch.zeros(0, self.width, device=self.device)
        distinct, text_rows = np.unique(
            np.array([text[:_MAX_CHARACTERS] for text in texts], object), return_inverse=True
        )
        tokens, lengths = self._tokenize(distinct.tolist())
        # Case and punctuation often make no difference to the tokens. The length in front sorts the rows by it.
        rows, token_rows = np.unique(np.column_stack([lengths, tokens]), axis=0, return_inverse=True)
        on_device, order = upload((rows[:, 1:], token_rows.ravel()[text_rows]), self.device)
        size, model, vectors = _CPU_BATCH if self.device.type == "cpu" else _DEVICE_BATCH, self._model, []
        with torch.no_grad(), contextlib.ExitStack() as stack:
            is_long = len(rows) > 8 * size
            advance = stack.enter_context(progress("Embedding", len(rows), "sentences")) if is_long else int
            for start in range(0, len(rows), size):
                output = model(input_ids=on_device[start : start + size, : rows[start : start + size, 0].max()])
                vectors.append(output.text_embeds if self._kind == "clip" else output.pooler_output)
                advance(len(vectors[-1]))
        return functional.normalize(torch.cat(vectors).float(), dim=1)[order]

    def _tokenize(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """[N, T] tokens, and how many of each row matter.

        SigLIP was trained without a mask, so its padding is part of the input. CLIP's tokens see only earlier ones.
        """
        encoded = self._tokenizer(
            [text.lower() for text in texts],  # SigLIP 2 was trained on lower case, and its tokenizer does not know
            padding="max_length",
            padding_side="right",
            truncation=True,
            max_length=self._model.config.max_position_embeddings,
            return_attention_mask=True,
            return_tensors="np",
        )
        tokens = encoded["input_ids"]
        return tokens, encoded["attention_mask"].sum(axis=1) if self._kind == "clip" else np.full(*tokens.shape)

    @cached_property
    def _tokenizer(self) -> "PreTrainedTokenizerBase":
        from transformers import AutoTokenizer

        self.pretrained.settings("tokenizer_config.json")  # without its files, transformers makes an empty tokenizer
        config = self.pretrained.config()
        with self.pretrained.loading():
            return AutoTokenizer.from_pretrained(
                self.pretrained.folder, config=config, trust_remote_code=False, split_special_tokens=True
            )

    @cached_property
    def _model(self) -> "PreTrainedModel":
        config, dtype = self.pretrained.config(), DTYPES[self.precision]
        if self._kind == "clip":
            from transformers import CLIPTextModelWithProjection

            config.text_config.projection_dim = config.projection_dim
            model = self.pretrained.load(CLIPTextModelWithProjection, config.text_config, dtype, ("text_",))
        else:
            from transformers import SiglipTextModel

            model = self.pretrained.load(SiglipTextModel, config.text_config, dtype, ("text_",))
            # Only the last token is read, so the last layer's MLP needs no other.
            model.encoder.layers[-1].mlp.register_forward_pre_hook(lambda mlp, inputs: inputs[0][:, -1:])
        return model.to(self.device)
