"""Harder generated scenes: five to eight shapes on a grid, with sentences that count or follow a chain.

Every sentence has one answer. testA has new scenes; testB has new scenes, and only combinations of words that no other
split has. Half of the relationships compare colours, so they need the pixels.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from .scenes import COLOURS, HEIGHT, SHAPES, WIDTH, Scene, Shape, draw, write_scenes

Cell = tuple[int, int]  # column, row
_COLUMNS, _ROWS = 5, 4
_SPLITS = ("train",) * 7 + ("val", "testA", "testB")
_STEPS = {"left": (-1, 0), "right": (1, 0), "top": (0, -1), "bottom": (0, 1)}
_RELATIONS = {
    "left": ("left of", "to the left of"),
    "right": ("right of", "to the right of"),
    "top": ("above", "over"),
    "bottom": ("below", "under"),
}
_ORDINALS = ("first", "second", "third", "fourth")
_COUNTING = (
    "{0} {1} from the {2}",
    "the {0} {1} from the {2}",
    "from the {2} the {0} {1}",
    "the {1} that is {0} from the {2}",
)
_CHAINING = ("the {} {} the {} {} the {}", "{} {} the {} that is {} the {}", "the {} that is {} the {} {} the {}")
_TURNS = [(a, b) for a, b in itertools.product(_STEPS, _STEPS) if not np.dot(_STEPS[a], _STEPS[b])]
_UNSEEN_CHAINS = (("left", "top"), ("bottom", "right"))
_WARM = ("red", "yellow")
_MOST_SENTENCES = 5


class _Piece(NamedTuple):
    kind: str
    colour: str


class _Question(NamedTuple):
    target: Cell
    wordings: list[str]
    is_unseen: bool


Board = dict[Cell, _Piece]


def sentence_kind(sentence: str) -> Literal["ordinal", "chain", "plain"]:
    words = sentence.split()
    return "ordinal" if "from" in words else "chain" if len(words) > 3 else "plain"


def _step(cell: Cell, side: str, times: int = 1) -> Cell:
    return cell[0] + times * _STEPS[side][0], cell[1] + times * _STEPS[side][1]


def _pick(options: Sequence[str], random: np.random.Generator, count: int) -> list[str]:
    return [options[number] for number in random.permutation(len(options))[:count]]


def _line(random: np.random.Generator) -> dict[Cell, str]:
    """A row or a column of like shapes."""
    side, length = (("right", _COLUMNS), ("bottom", _ROWS))[random.integers(2)]
    places = random.permutation(length)[: random.integers(3, length + 1)].tolist()
    return dict.fromkeys((_step((0, 0), side, place) for place in places), _pick(SHAPES, random, 1)[0])


def _twin_chains(random: np.random.Generator) -> dict[Cell, str]:
    """Two chains that turn the same corner. Only the shapes at the corners tell which end belongs to which anchor."""
    anchor, middle, end = _pick(SHAPES, random, 3)
    first, second = _TURNS[random.integers(len(_TURNS))]
    width, depth = (_COLUMNS, _ROWS) if _STEPS[first][0] else (_ROWS, _COLUMNS)
    across, along = random.permutation(width - 1)[:2].tolist(), (1 + random.permutation(depth - 1)[:2]).tolist()
    places: dict[Cell, str] = {}
    for corner, turn in zip(across, along):
        places |= {(corner, int(random.integers(min(along)))): anchor, (corner, turn): middle}
        places[int(random.integers(max(across) + 1, width)), turn] = end
        if min(across):  # room for an end on the other side too
            places[int(random.integers(min(across))), turn] = end
    return {_step(_step((0, 0), first, u), second, v): kind for (u, v), kind in places.items()}


def _board(kinds: dict[Cell, str], random: np.random.Generator) -> Board:
    """The figure somewhere on the grid, among other shapes, all in random colours."""
    cells = np.array(list(kinds))
    cells += random.integers(-cells.min(axis=0), (_COLUMNS, _ROWS) - cells.max(axis=0))
    placed = {(column, row): kind for (column, row), kind in zip(cells.tolist(), kinds.values())}
    free = [cell for cell in itertools.product(range(_COLUMNS), range(_ROWS)) if cell not in placed]
    for number in random.permutation(len(free))[: max(random.integers(5, 9) - len(placed), 0)]:
        placed[free[number]] = _pick(SHAPES, random, 1)[0]
    order = list(placed)  # shuffled below, so that an annotation's place tells nothing
    return {
        order[n]: _Piece(placed[order[n]], _pick(list(COLOURS), random, 1)[0]) for n in random.permutation(len(order))
    }


def _ordinals(board: Board) -> Iterator[_Question]:
    for kind, colour in itertools.product(SHAPES, ("", *COLOURS)):
        alike = [cell for cell, piece in board.items() if piece.kind == kind]
        counted = [cell for cell in alike if colour in ("", board[cell].colour)]
        if len(counted) < (2 if colour else 3) or (colour and counted == alike):
            continue
        for number, (side, (across, down)) in enumerate(_STEPS.items()):
            by_place = {-(across * column + down * row): (column, row) for column, row in counted}
            for rank, place in enumerate(sorted(by_place)[: len(_ORDINALS)] if len(by_place) == len(counted) else ()):
                wordings = [form.format(_ORDINALS[rank], f"{colour} {kind}".strip(), side) for form in _COUNTING]
                yield _Question(by_place[place], wordings, (rank + number + 2 * SHAPES.index(kind)) % 5 == 0)


def _beyond(board: Board, cells: Iterable[Cell], side: str, kind: str | None = None) -> list[Cell]:
    """The cells on that side of any of `cells`, in the same row or column; with `kind`, those that hold one."""
    line = {_step(cell, side, times) for cell in cells for times in range(1, _COLUMNS)}
    return [cell for cell, piece in board.items() if cell in line and piece.kind == kind] if kind else list(line)


def _chains(board: Board) -> Iterator[_Question]:
    """With one answer; and with more for a reader who skips the anchor, or the shape between."""
    unique = [(cell, piece) for cell, piece in board.items() if list(board.values()).count(piece) == 1]
    for (cell, anchor), (first, second), via in itertools.product(unique, _TURNS, SHAPES):
        middles = _beyond(board, [cell], second, via)
        for kind in SHAPES if len(middles) == 1 else ():
            skipping = [c for c, piece in board.items() if piece.kind == via], _beyond(board, [cell], second)
            targets = _beyond(board, middles, first, kind)
            if len(targets) != 1 or any(len(_beyond(board, cells, first, kind)) < 2 for cells in skipping):
                continue
            wordings = [
                form.format(kind, one, via, two, f"{anchor.colour} {anchor.kind}")
                for form, one, two in itertools.product(_CHAINING, _RELATIONS[first], _RELATIONS[second])
            ]
            yield _Question(targets[0], wordings, (first, second) in _UNSEEN_CHAINS)


def _relationships(board: Board) -> Iterator[tuple[int, str, int]]:
    """Of neighbours: which has the warmer colour or, if neither does, where they lie."""
    cells = list(board)
    for (target, cell), side in itertools.product(enumerate(cells), _STEPS):
        if (neighbour := _step(cell, side)) in board:
            warmth = (board[neighbour].colour in _WARM) - (board[cell].colour in _WARM)
            placed = {"top": "above", "bottom": "below"}.get(side, "next to")
            yield cells.index(neighbour), (placed, "warmer than", "cooler than")[warmth], target


def _scene(split: str, is_chained: bool, random: np.random.Generator) -> Scene:
    questions: list[_Question] = []
    while not questions:
        board = _board(_twin_chains(random) if is_chained else _line(random), random)
        found = (_chains if is_chained else _ordinals)(board) if any(_relationships(board)) else ()
        questions = [each for each in found if each.is_unseen == (split == "testB")]
    questions = [questions[number] for number in random.permutation(len(questions))[:_MOST_SENTENCES]]
    unique = [cell for cell, piece in board.items() if list(board.values()).count(piece) == 1 and split != "testB"]
    questions += [_Question(cell, [f"the {board[cell].colour} {board[cell].kind}"], False) for cell in unique[:2]]
    sentences: dict[int, list[str]] = {}
    for question in questions:
        sentences.setdefault(list(board).index(question.target), []).extend(_pick(question.wordings, random, 1))
    centres = (np.array(list(board)) + 0.5) * (WIDTH / _COLUMNS, HEIGHT / _ROWS) + random.uniform(
        -3, 3, (len(board), 2)
    )
    shapes = [Shape.at(*piece, centre, random.uniform(16, 20)) for piece, centre in zip(board.values(), centres)]
    return Scene(split, shapes, sentences, list(_relationships(board)), None)


def generate_puzzles(root: Path, count: int, seed: int = 0, pictures: bool = True) -> dict[int, str]:
    """As `write_scenes`. A scene depends only on the seed and its number, with or without its picture."""

    def scene(number: int) -> Scene:
        random = np.random.default_rng([seed, number])
        made = _scene(_SPLITS[number % len(_SPLITS)], (number + number // len(_SPLITS)) % 2 == 1, random)
        return dataclasses.replace(made, picture=draw(made.shapes, random)) if pictures else made

    colours = write_scenes(root, map(scene, range(1, count + 1)))
    for name, aliases in (("object_alias.txt", "circle,disc"), ("relationship_alias.txt", "next to,beside")):
        (root / name).write_text(aliases)  # part of Visual Genome's layout
    return colours
