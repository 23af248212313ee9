"""The pretrained text encoder that both `plus` presets use: its word pieces, and its vectors, computed once."""

import json
import threading
import zlib
from collections.abc import Sequence

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from roicache.models.text_encoder import encode_tokens, frozen_bert
from roicache.runtime.device import DTYPES, autocast, mixed_precision
from roicache.runtime.errors import InputError
from roicache.runtime.hub import hub_file
from roicache.runtime.transfers import upload

from .words import UNKNOWN, Tokens, WordRule, WordTokenizer, words

ENCODER_MAX_TOKENS = 30
_MAX_WORD_LENGTH = 40
_BLOCK_SENTENCES = 512
_TABLE_BYTES = 1 << 30
_LENGTH_STEP = 1.3  # sentences that are encoded together differ in length by less than this factor
_SPELLING_SCALE = 0.25  # about half the size of an encoder's own values


def encoder_config(repository: str) -> dict[str, object]:
    config: dict[str, object] = json.loads(hub_file(repository, "config.json").read_bytes())
    if (config.get("model_type"), config.get("pad_token_id")) != ("bert", 0):
        raise InputError(f"--text-encoder takes a model of type bert; {repository} is {config.get('model_type')}.")
    return config


def encoder_width(repository: str) -> int:
    return int(str(encoder_config(repository)["hidden_size"]))


def encoder_vocabulary(repository: str) -> list[str]:
    return hub_file(repository, "vocab.txt").read_text("utf-8").removesuffix("\n").split("\n")


def load_pretrained(bert: nn.Module, repository: str) -> nn.Module:
    """A task head or pooler in the file is ignored."""
    stored = load_file(hub_file(repository, "model.safetensors"))
    if missing := bert.load_state_dict({k.removeprefix("bert."): v for k, v in stored.items()}, False).missing_keys:
        raise InputError(f"{repository} is not a plain BERT encoder: it lacks {missing[0]}.")
    return bert


def name_vectors(repository: str, names: Sequence[str], bert: nn.Module | None = None) -> Tensor:
    """[N, C] on the CPU: each name's mean token embedding, of unit length. `bert` saves loading it again."""
    bert = bert or load_pretrained(frozen_bert(encoder_config(repository)), repository)
    tokenizer = PieceTokenizer(encoder_vocabulary(repository), ENCODER_MAX_TOKENS)
    tokens, cpu = tokenizer.encode(names), torch.device("cpu")
    owner = np.arange(len(names)).repeat(np.diff(tokens.start))
    each = WordVectors(bert, tokenizer, names, tokens, encoder_width(repository), cpu, "fp32").take(
        np.arange(len(owner))
    )
    sums = each.new_zeros(len(names), each.shape[1]).index_add_(0, torch.from_numpy(owner), each)
    return nn.functional.normalize(sums, dim=1)


class PieceTokenizer(WordTokenizer):
    """A BERT vocabulary's word pieces, between [CLS] and [SEP]."""

    def __init__(self, vocabulary: Sequence[str], max_tokens: int, rule: WordRule = words) -> None:
        from tokenizers import models, normalizers

        super().__init__(vocabulary, max_tokens, rule)
        self._model = models.WordPiece(self.numbers, unk_token=UNKNOWN)
        self._normalizer = normalizers.BertNormalizer(handle_chinese_chars=False)
        self._spelled: dict[str, tuple[list[int], int]] = {}

    def encode(self, texts: Sequence[str]) -> Tokens:
        first, last = self.numbers["[CLS]"], self.numbers["[SEP]"]
        return Tokens.of([[first, *self._each_piece(text)[0], last] for text in texts])

    def lost_spellings(self, text: str) -> list[int]:
        """For each piece, a hash of its word if the pieces do not spell that word, else 0."""
        return self._each_piece(text)[2]

    def by_word(self, text: str, values: np.ndarray) -> tuple[list[str], np.ndarray]:
        owner = np.array(self._each_piece(text)[1], int)
        found = self.words(text)[: owner.max(initial=0) + 1]
        shares = values[..., 1 : 1 + len(owner)] @ np.eye(len(found))[owner]
        return found, shares / np.maximum(shares.sum(axis=-1, keepdims=True), 1e-12)

    def _each_piece(self, text: str) -> tuple[list[int], list[int], list[int]]:
        """Each piece's number, its word's place in the sentence, and its word's lost spelling."""
        numbers, owners, lost = [], [], []
        for place, word in enumerate(self.rule(text)[: self.max_tokens]):
            pieces, spelling = self._spelled.get(word) or self._spelled.setdefault(word, self._spell(word))
            numbers += pieces
            owners += [place] * len(pieces)
            lost += [spelling] * len(pieces)
        return numbers[: self.max_tokens], owners[: self.max_tokens], lost[: self.max_tokens]

    def _spell(self, word: str) -> tuple[list[int], int]:
        if self.rule is not words:  # runs of format 1 keep a word's pieces up to its first unknown letter
            word = word[:_MAX_WORD_LENGTH]
            end = next((i for i, c in enumerate(word) if "##" * bool(i) + c not in self.numbers), len(word))
            known = [piece.id for piece in self._model.tokenize(word[:end])]
            return known + [self.numbers[UNKNOWN]] * (end < len(word)), 0
        pieces = self._model.tokenize(self._normalizer.normalize_str(word[:_MAX_WORD_LENGTH]))
        is_spelled = "".join(piece.value.removeprefix("##") for piece in pieces) == word
        return [piece.id for piece in pieces], 0 if is_spelled else 1 + zlib.crc32(word.encode())


class WordVectors:
    """The encoder's output for each token of some sentences, kept on the device from its first use.

    Sentences are encoded in fixed blocks, so a vector does not depend on what was asked before it and a resumed run
    sees the same ones. List them in the order of their use, and a short job encodes only a few blocks.
    """

    def __init__(
        self,
        bert: nn.Module,
        tokenizer: PieceTokenizer,
        texts: Sequence[str],
        tokens: Tokens,
        width: int,
        device: torch.device,
        precision: str,
    ) -> None:
        self.bert, self.tokenizer, self.texts, self.tokens = bert, tokenizer, texts, tokens
        self.device, self.precision = device, precision
        dtype = DTYPES[mixed_precision(device, precision)]
        self._bounds = np.r_[self.tokens.start[:-1:_BLOCK_SENTENCES], self.tokens.start[-1]]
        self._kept = int(self._bounds[self._bounds * width * dtype.itemsize <= _TABLE_BYTES][-1])
        self._table = torch.empty(self._kept + 1, width, dtype=dtype, device=device)
        self._is_done, self._lock = np.zeros(len(self._bounds), bool), threading.Lock()

    def take(self, places: np.ndarray) -> Tensor:
        """[W, C] for these indices into `tokens.number`."""
        blocks = np.unique(self._bounds.searchsorted(places[places < self._kept], side="right") - 1)
        for block in blocks[~self._is_done[blocks]].tolist():
            with self._lock:
                if not self._is_done[block]:
                    sentences = np.arange(len(self.texts))[block * _BLOCK_SENTENCES :][:_BLOCK_SENTENCES]
                    self._table[self._bounds[block] : self._bounds[block + 1]] = self._encode(sentences)
                    self._is_done[block] = True
        vectors = self._table.index_select(0, self._on_device(places.clip(max=self._kept)))
        if len(beyond := np.flatnonzero(places >= self._kept)):  # these are encoded each time
            sentences = np.unique(self.tokens.start.searchsorted(places[beyond], side="right") - 1)
            every = self.tokens.places(sentences)
            rows = self._on_device(every[every >= 0].searchsorted(places[beyond]))
            vectors.index_copy_(0, self._on_device(beyond), self._encode(sentences).index_select(0, rows))
        return vectors

    def _on_device(self, values: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(values), self.device)

    def _encode(self, sentences: np.ndarray) -> Tensor:
        """[W, C]: these ascending sentences' tokens, one after another."""
        lengths = self.tokens.start[sentences + 1] - self.tokens.start[sentences]
        starts, group = np.cumsum(lengths) - lengths, (np.log(lengths) // np.log(_LENGTH_STEP))
        vectors = self._table.new_empty(int(lengths.sum()), self._table.shape[1])
        for chosen in (np.flatnonzero(group == number) for number in np.unique(group)):
            tokens = self.tokens.padded(sentences[chosen])
            row, column = np.nonzero(np.arange(tokens.shape[1]) < lengths[chosen, None])
            with autocast(self.device, self.precision):
                found = encode_tokens(self.bert, self._on_device(tokens)).flatten(0, 1)
            found = found.index_select(0, self._on_device(row * tokens.shape[1] + column)).to(vectors.dtype)
            vectors.index_copy_(0, self._on_device(starts[chosen][row] + column), found)
        # The encoder drops accents and vowel signs, and knows few scripts. A fixed vector keeps such words apart.
        lost = {
            start + 1 + place: np.random.default_rng(spelling).normal(0, _SPELLING_SCALE, vectors.shape[1])
            for start, number in zip(starts.tolist(), sentences.tolist())
            if not self.texts[number].isascii()
            for place, spelling in enumerate(self.tokenizer.lost_spellings(self.texts[number]))
            if spelling
        }
        if lost:
            marks = self._on_device(np.array(list(lost.values()), np.float32)).to(vectors.dtype)
            vectors.index_add_(0, self._on_device(np.array(list(lost))), marks)
        return vectors
