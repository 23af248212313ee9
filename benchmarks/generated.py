"""A generated dataset with COCO's image sizes, in the RefCOCO and Visual Genome layouts. Its labels are random."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from roicache.extract.datasets.scenes import COLOURS, SHAPES, Scene, Shape, write_scenes

# The commonest sizes among 10,556 images of COCO train2014, with their percentages. The rest have about 900 sizes.
_COMMON_SIZES = {
    (640, 480): 20.5, (640, 427): 12.5, (480, 640): 5.9, (500, 375): 5.6, (640, 426): 5.0, (427, 640): 3.1,
    (640, 428): 2.7, (640, 425): 2.6, (500, 333): 1.8, (375, 500): 1.7, (640, 424): 1.5, (640, 360): 1.5,
}  # fmt: skip
# Of the rest: quantiles of the short side over the long side, and the fractions that are landscape and 640 long.
_ASPECT_QUANTILES = {0: 0.3, 0.01: 0.37, 0.1: 0.565, 0.25: 0.661, 0.5: 0.686, 0.75: 0.76, 0.9: 0.936, 0.99: 1, 1: 1}
_LANDSCAPE_FRACTION, _FULL_SIZE_FRACTION = 0.62, 0.75
_TEXTURE_SIDE, _JPEG_QUALITY = 2048, 92
_WORD_COUNT, _PREDICATE_COUNT = 2000, 50
_SPLITS = ("train",) * 8 + ("val", "testA")


def draw_image_size(rng):
    threshold = rng.uniform(0, 100)
    for size, percentage in _COMMON_SIZES.items():
        if (threshold := threshold - percentage) < 0:
            return size
    long_side = 640 if rng.random() < _FULL_SIZE_FRACTION else 500
    short_side = round(long_side * np.interp(rng.random(), *zip(*_ASPECT_QUANTILES.items())))
    return (long_side, short_side) if rng.random() < _LANDSCAPE_FRACTION else (short_side, long_side)


def _build_texture(rng):
    """Noise with a 1/f spectrum, as in photographs. A flat image would decode several times as fast."""
    frequency = np.hypot(np.fft.fftfreq(_TEXTURE_SIDE)[:, None], np.fft.rfftfreq(_TEXTURE_SIDE))
    spectrum = np.fft.rfft2(rng.standard_normal((3, _TEXTURE_SIDE, _TEXTURE_SIDE))) / frequency.clip(min=1 / 256)
    noise = np.fft.irfft2(spectrum).transpose(1, 2, 0)
    correlated = noise[..., :1] + 0.3 * noise
    return Image.fromarray((128 + 50 * correlated / correlated.std()).clip(0, 255).astype(np.uint8))


def _draw_scene(split, rng):
    """About 9 boxes, 7 sentences of 3.5 words on 2.5 of them, and 8 relationships."""
    size, box_count = draw_image_size(rng), 2 + int(rng.exponential(7.5))
    radii = rng.uniform(0.04, 0.4, box_count) * min(size)
    shapes = [
        Shape.at(SHAPES[rng.integers(len(SHAPES))], next(iter(COLOURS)), rng.uniform(r, np.subtract(size, r)), r)
        for r in radii
    ]

    def draw_sentence():
        return " ".join(f"word{rank % _WORD_COUNT}" for rank in rng.zipf(1.3, 1 + rng.negative_binomial(2, 0.44)))

    sentences = {index: [draw_sentence() for _ in range(3)] for index in range(min(rng.integers(2, 4), box_count))}
    predicates = rng.integers(_PREDICATE_COUNT, size=box_count - 1)
    relationships = [(index, f"predicate {value}", index + 1) for index, value in enumerate(predicates.tolist())]
    return Scene(split, shapes, sentences, relationships, None, size)


def generate_dataset(root, image_count):
    rng = np.random.default_rng(0)
    scenes = [_draw_scene(_SPLITS[index % len(_SPLITS)], rng) for index in range(image_count)]
    write_scenes(root, scenes)
    texture, corners = _build_texture(rng), rng.integers(_TEXTURE_SIDE - 640, size=(image_count, 2)).tolist()

    def write_image(index):
        (x, y), (width, height) = corners[index], scenes[index].size
        image = texture.crop((x, y, x + width, y + height))
        # The comment makes each file distinct, even if two have the same pixels.
        image.save(root / "images" / f"{index + 1}.jpg", quality=_JPEG_QUALITY, subsampling=0, comment=str(index))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(write_image, range(image_count)))
