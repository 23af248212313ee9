"""Generated scenes of coloured shapes, in the RefCOCO and VG layouts. They prove mechanics, not accuracy.

A scene has two large shapes of one kind, each with a small companion of another kind. Some sentences tell the two
apart by colour, some by side and some by companion, so each of MAttNet's modules has sentences that only it can solve.
"""

import itertools
import json
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

WIDTH, HEIGHT = 256, 192
COLOURS = {"red": (220, 45, 40), "green": (45, 170, 70), "blue": (45, 85, 225), "yellow": (240, 210, 45)}
# Radii of the outline's corners, evenly spaced from the top.
_OUTLINES = {"circle": [1] * 20, "square": [1, 2**0.5] * 4, "triangle": [1] * 3, "star": [1, 0.5] * 5}
SHAPES = list(_OUTLINES)
_INVERSE = {"above": "below", "below": "above", "inside": "around", "next to": "next to"}
_SPLITS = ("train",) * 7 + ("val", "testA", "testA")
_FIRST_ID = 4


@dataclass(frozen=True)
class Shape:
    kind: str
    colour: str
    outline: np.ndarray  # [corners, 2]

    @classmethod
    def at(cls, kind: str, colour: str, centre: np.ndarray, radius: float) -> "Shape":
        radii = np.array(_OUTLINES[kind])
        angles = np.linspace(0, 2 * np.pi, len(radii), endpoint=False)
        points = np.column_stack([np.sin(angles), -np.cos(angles)]) * radii[:, None]
        points = (points - points.min(axis=0)) / np.ptp(points, axis=0) * 2 - 1
        return cls(kind, colour, (centre + radius * points).round(1))

    @property
    def xywh(self) -> list[float]:
        return [*self.outline.min(axis=0).tolist(), *np.ptp(self.outline, axis=0).round(1).tolist()]


@dataclass(frozen=True)
class Scene:
    """Sentences and relationships name shapes by their place in `shapes`."""

    split: str
    shapes: list[Shape]
    sentences: dict[int, list[str]]
    relationships: list[tuple[int, str, int]]
    picture: Image.Image | None
    size: tuple[int, int] = (WIDTH, HEIGHT)


def _compose(random: np.random.Generator) -> tuple[list[Shape], list[str]]:
    """The left and right shape, then their companions; and how each companion lies to its shape."""
    kind, *companions = random.permutation(SHAPES)[:3].tolist()
    colours = random.permutation(list(COLOURS)).tolist()
    large, small, predicates = [], [], random.choice(list(_INVERSE), 2).tolist()
    for side, predicate in enumerate(predicates):
        radius, little = random.uniform(26, 32), random.uniform(13, 16)
        centre = np.array([WIDTH * (0.26 + 0.48 * side), HEIGHT / 2]) + random.uniform(-1, 1, 2) * (3, 28)
        step = {"above": (0, -1), "below": (0, 1), "inside": (0, 0), "next to": (random.choice([-1, 1]), 0)}[predicate]
        large.append(Shape.at(kind, colours[side], centre, radius))
        small.append(Shape.at(companions[side], colours[2 + side], centre + np.multiply(step, radius + little), little))
    return large + small, predicates


def draw(shapes: list[Shape], random: np.random.Generator) -> Image.Image:
    ground = random.uniform(150, 215) + random.normal(0, 4, (HEIGHT, WIDTH, 3))
    image = Image.fromarray(ground.clip(0, 255).astype(np.uint8))
    for shape in shapes:
        ImageDraw.Draw(image).polygon(shape.outline.ravel().tolist(), COLOURS[shape.colour], outline=(30, 30, 30))
    return image


def _scenes(count: int, random: np.random.Generator) -> Iterator[Scene]:
    for image_id in range(1, count + 1):
        (shapes, predicates), sentences, rows = _compose(random), {}, []
        for side, (shape, companion, predicate) in enumerate(zip(shapes, shapes[2:], predicates)):
            sentences[side] = [
                f"the {shape.colour} {shape.kind}",
                f"{shape.kind} on the {('left', 'right')[side]}",
                f"the {shape.kind} with the {companion.kind}",
            ]
            rows += [(2 + side, predicate, side), (side, _INVERSE[predicate], 2 + side)]
        yield Scene(_SPLITS[image_id % len(_SPLITS)], shapes, sentences, rows, draw(shapes, random))


def generate_scenes(root: Path, count: int, seed: int = 0) -> None:
    write_scenes(root, _scenes(count, np.random.default_rng(seed)))


def write_scenes(root: Path, scenes: Iterable[Scene]) -> dict[int, str]:
    """Write one folder that is both a RefCOCO root and a Visual Genome root. Returns each annotation id's colour."""
    (root / "images").mkdir(parents=True, exist_ok=True)
    (root / "refcoco").mkdir(exist_ok=True)
    images, annotations, relationships, sentence_ids = [], [], [], itertools.count()
    refs: list[dict[str, object]] = []
    colours: dict[int, str] = {}
    splits: dict[str, list[int]] = {"train": [], "val": [], "test": []}
    for image_id, scene in enumerate(scenes, 1):
        if scene.picture:
            scene.picture.save(root / "images" / f"{image_id}.jpg", quality=92)
        ids = range(_FIRST_ID + len(colours), _FIRST_ID + len(colours) + len(scene.shapes))
        splits[scene.split.rstrip("AB")].append(image_id)
        images.append({"id": image_id, "file_name": f"{image_id}.jpg", "width": scene.size[0], "height": scene.size[1]})
        for object_id, shape in zip(ids, scene.shapes):
            colours[object_id] = shape.colour
            geometry = {"bbox": shape.xywh, "segmentation": [shape.outline.ravel().tolist()], "iscrowd": 0}
            annotations.append(
                {"id": object_id, "image_id": image_id, "category_id": SHAPES.index(shape.kind) + 1, **geometry}
            )
        for target, texts in scene.sentences.items():
            sentences = [{"sent_id": next(sentence_ids), "sent": text, "tokens": text.split()} for text in texts]
            place = {"ann_id": ids[target], "image_id": image_id, "split": scene.split}
            refs.append({"ref_id": len(refs), **place, "sentences": sentences})
        ends = [{"object_id": i, "name": s.kind, **dict(zip("xywh", s.xywh))} for i, s in zip(ids, scene.shapes)]
        rows = [
            {"subject": ends[a], "predicate": predicate, "object": ends[b]} for a, predicate, b in scene.relationships
        ]
        relationships.append({"image_id": image_id, "relationships": rows})
    categories = [{"id": number, "name": name} for number, name in enumerate(SHAPES, 1)]
    files = {
        "refcoco/instances.json": {"images": images, "annotations": annotations, "categories": categories},
        "image_data.json": [
            {"image_id": image["id"], "width": image["width"], "height": image["height"]} for image in images
        ],
        "relationships.json": relationships,
        "splits.json": splits,
    }
    for name, content in files.items():
        (root / name).write_text(json.dumps(content))
    (root / "refcoco" / "refs(unc).p").write_bytes(pickle.dumps(refs, protocol=2))
    return colours
