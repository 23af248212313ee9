"""What is read out of expressions: their mirror image, their kind of wording, and attribute labels."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Literal

import numpy as np

from ..text.words import words

MAX_ATTRIBUTES = 50
_COLOURS = frozenset(
    "white green blue red yellow black brown pink dark light orange gray grey purple beige tan".split()
)
# Each of these ends the phrase that describes the object itself.
LINKS = frozenset(
    "in on at with without of to by from near next behind beside between under underneath below above over that who "
    "which whose is are has holding wearing sitting standing looking closest nearest against inside".split()
)
_NOT_ATTRIBUTES = frozenset(
    "a an the this his her their its s and or not no one two three four half part most very far only just partial "
    "left right top bottom middle center centre front back upper lower leftmost rightmost side corner closer farthest "
    "furthest background foreground first second third fourth last 1st 2nd 3rd 4th big bigger biggest small smaller "
    "smallest large larger largest little tall taller tallest short shorter long thing".split()
)
_PLACES = frozenset(
    "left right top bottom middle center centre front back upper lower leftmost rightmost topmost corner closest "
    "closer nearest farthest furthest background foreground first second third fourth last 1st 2nd 3rd 4th".split()
)
_RELATIONS = frozenset(
    "next behind beside between under underneath below above over near against inside holding riding carrying".split()
)
_PLACE_OF_ANOTHER = re.compile(r"\b(left|right|front|top|back) of (?!(the )?(photo|pic|picture|image|screen|frame)\b)")
_SIDE = re.compile(r"\b(left|right)(?=(most|hand)?\b)")


def wording(sentence: str) -> Literal["relational", "spatial", "plain"]:
    """By English key words: whether it places its object by another one, in the photo, or not at all."""
    tokens = words(sentence)
    if _RELATIONS.intersection(tokens) or _PLACE_OF_ANOTHER.search(" ".join(tokens)):
        return "relational"
    return "spatial" if _PLACES.intersection(tokens) else "plain"


def mirrored(text: str) -> str:
    """Left and right swapped. A sentence that has neither stays as it is."""
    swapped, count = _SIDE.subn(lambda match: "left" if match[1] == "right" else "right", text.lower())
    return swapped if count else text


def attribute_words(sentence: str, category_words: set[str]) -> set[str]:
    """The head noun and its adjectives, and a colour right after "in": what the authors' parser rules keep."""
    tokens = words(sentence)
    end = next((index for index, word in enumerate(tokens) if word in LINKS), len(tokens))
    found = set(tokens[:end])
    if tokens[end : end + 1] == ["in"]:
        found |= _COLOURS.intersection(tokens[end + 1 : end + 3])
    return {word for word in found - _NOT_ATTRIBUTES - category_words if not word.isdigit()}


def choose_attributes(per_object: Iterable[set[str]]) -> tuple[list[str], list[float]]:
    """The most frequent attributes, and their loss weights: 1 / sqrt(count), mapped linearly onto 1 to 10."""
    counts = Counter(word for found in per_object for word in found)
    names = sorted(counts, key=lambda word: (-counts[word], word))[:MAX_ATTRIBUTES]
    rarity = np.array([counts[name] for name in names], float) ** -0.5
    return names, (1 + 9 * (rarity - rarity.min()) / max(np.ptp(rarity), 1e-9)).tolist() if names else []
