"""The harder generated scenes, read back from their files and solved by a plain reading of each sentence."""

import re
from collections import Counter, defaultdict

import pytest

from roicache.cache_schema import boxes
from roicache.extract.datasets import read_dataset
from roicache.extract.datasets.puzzles import generate_puzzles, sentence_kind

SIDES = {"left": (0, -1), "right": (0, 1), "top": (1, -1), "bottom": (1, 1)}
RELATIONS = {"left": "left", "right": "right", "above": "top", "over": "top", "below": "bottom", "under": "bottom"}
ORDINALS = ["first", "second", "third", "fourth"]


@pytest.fixture(scope="module")
def puzzles(tmp_path_factory):
    colours = generate_puzzles(root := tmp_path_factory.mktemp("puzzles"), 300, pictures=False)
    return root, colours


def lies(centre, side, other):
    axis, sign = SIDES[side]
    return sign * (centre[axis] - other[axis]) > 20 and abs(centre[1 - axis] - other[1 - axis]) < 20


def test_every_sentence_has_one_answer_and_testb_only_new_combinations(puzzles):
    root, colours = puzzles
    dataset, combinations, kinds = read_dataset("refcoco", root), defaultdict(set), Counter()
    objects, centres = dataset.objects, boxes.centres(dataset.objects.box)
    assert {len(rows) for rows in dataset.objects_by_image} == {5, 6, 7, 8}
    for target, text, split in zip(dataset.expressions.object, dataset.expressions.text, dataset.expressions.split):
        nouns = re.findall(r"(?:(red|green|blue|yellow) )?(circle|square|triangle|star)", text)
        groups = [
            [
                row
                for row in dataset.objects_by_image[objects.image[target]]
                if dataset.categories[objects.category[row]] == kind and colour in ("", colours[objects.id[row]])
            ]
            for colour, kind in nouns
        ]
        kinds[split, kind := sentence_kind(text)] += 1
        if kind == "ordinal":
            (rank,), (side,) = ([word for word in text.split() if word in known] for known in (ORDINALS, SIDES))
            axis, sign = SIDES[side]
            assert sorted(groups[0], key=lambda row: -sign * centres[row, axis])[ORDINALS.index(rank)] == target
            combinations[split == "testB"].add((rank, side, nouns[0][1]))
        elif kind == "chain":
            first, second = (RELATIONS[word] for word in text.split() if word in RELATIONS)
            (anchor,) = groups[2]
            middles = [row for row in groups[1] if lies(centres[row], second, centres[anchor])]
            with_both, with_one = (
                [row for row in groups[0] if any(lies(centres[row], first, centres[other]) for other in others)]
                for others in (middles, groups[1])
            )
            ahead = [
                row
                for row in groups[0]
                if all(
                    sign * (centres[row] - centres[anchor])[axis] > 20 for axis, sign in (SIDES[first], SIDES[second])
                )
            ]
            assert with_both == [target] and len(with_one) > 1 and len(ahead) > 1
            combinations[split == "testB"].add((first, second))
        else:
            assert groups == [[target]]
    assert not combinations[True] & combinations[False]
    assert (
        min(kinds[split, kind] for split in ("train", "val", "testA", "testB") for kind in ("ordinal", "chain")) >= 10
    )


def test_half_of_the_predicates_follow_from_colours_alone(puzzles):
    dataset = read_dataset("vg", puzzles[0])
    counts = Counter(dataset.predicates[number] for number in dataset.relationships.predicate)
    assert counts["warmer than"] == counts["cooler than"] == pytest.approx(counts.total() / 4, rel=0.15)
