"""From text to words and their numbers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import regex

UNKNOWN = "[UNK]"
# Scripts that put no spaces between words. There each character, with its marks, is a token.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(
    rf"[[{_UNSPACED}]&&[\p{{L}}\p{{N}}]]\p{{M}}*|(?:[[\p{{L}}\p{{N}}]--[{_UNSPACED}]]\p{{M}}*)+", regex.V1
)
_ASCII_WORD, _INVISIBLE = re.compile("[a-z0-9]+"), re.compile("[\u00ad\u200c\u200d]")

WordRule = Callable[[str], list[str]]


def words(text: str) -> list[str]:
    """Lower case, without punctuation. Accents and vowel signs stay: they tell words apart."""
    if text.isascii():
        return _ASCII_WORD.findall(text.lower())
    return _WORD.findall(_INVISIBLE.sub("", unicodedata.normalize("NFKC", text).lower()))


def words_without_marks(text: str) -> list[str]:
    """How runs of format 1 were trained to read."""
    return re.findall(r"[^\W_]+", re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text).lower()))


def is_unspaced(text: str) -> bool:
    return not text.isascii() and bool(regex.search(f"[{_UNSPACED}]", text))


def learn_vocabulary(sentences: Iterable[str], categories: Iterable[str], min_count: int) -> list[str]:
    """The frequent training words and the categories' words, after padding and the unknown word."""
    counts = Counter(word for sentence in sentences for word in words(sentence))
    kept = {word for word, count in counts.items() if count >= min_count} | set(words(" ".join(categories)))
    return ["[PAD]", UNKNOWN, *sorted(kept)]


class Tokens(NamedTuple):
    """Sentences' tokens, one after another."""

    number: np.ndarray  # [W]
    start: np.ndarray  # [S + 1]

    @classmethod
    def of(cls, sentences: Sequence[Sequence[int]]) -> "Tokens":
        numbers = np.array([number for sentence in sentences for number in sentence], np.int64)
        return cls(numbers, np.cumsum([0, *map(len, sentences)]))

    def places(self, sentences: np.ndarray) -> np.ndarray:
        """[len(sentences), T] indices into `number`; -1 past a sentence's end."""
        first, end = self.start[sentences, None], self.start[sentences + 1, None]
        places = first + np.arange((end - first).max())
        return np.where(places < end, places, -1)

    def padded(self, sentences: np.ndarray) -> np.ndarray:
        """[len(sentences), T] numbers; 0 past a sentence's end."""
        places = self.places(sentences)
        return self.number[places] * (places >= 0)


class WordTokenizer:
    """A token for each word."""

    def __init__(self, vocabulary: Sequence[str], max_tokens: int, rule: WordRule = words) -> None:
        self.numbers = {token: number for number, token in enumerate(vocabulary)}
        self.max_tokens, self.rule = max_tokens, rule

    def words(self, text: str) -> list[str]:
        return self.rule(text)[: self.max_tokens] or [UNKNOWN]

    def encode(self, texts: Sequence[str]) -> Tokens:
        unknown = self.numbers[UNKNOWN]
        return Tokens.of([[self.numbers.get(word, unknown) for word in self.words(text)] for text in texts])

    def by_word(self, text: str, values: np.ndarray) -> tuple[list[str], np.ndarray]:
        """The words that were read, and [..., T] shares of attention on the tokens as shares on them."""
        found = self.words(text)
        return found, values[..., : len(found)]
