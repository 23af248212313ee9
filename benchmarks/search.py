"""One query over many cached regions, against transformers and a matrix product on a memory map of them."""

import secrets
import shutil
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer, SiglipTextModel

from roicache.cache_schema import AnnotationSet, Images, Objects, write_features
from roicache.pipelines.photo import RegionSearch
from roicache.pipelines.photo.extractor import aligned_recipe
from roicache.runtime.device import DTYPES, mixed_precision
from roicache.runtime.pretrained import TEXT_TOWER, Pretrained

from .timing import compare, median_seconds, seconds

_BOXES = 20  # a photo


def bench_search(folder, regions=1_000_000, source=None):
    """Random vectors, and 6 kB of disk for each. Both sides embed the sentence and select 50 hits."""
    folder, images = Path(folder, "search"), regions // _BOXES
    folder.mkdir()
    recipe = aligned_recipe(tap := "siglip", source, torch.device("cpu"), "auto")
    width, random, rows = recipe.taps[tap][-1], np.random.default_rng(0), np.arange(images * _BOXES)
    annotations = AnnotationSet(
        name="random",
        images=Images(id=range(images), size=[(10 * _BOXES, 10)] * images),
        objects=Objects(image=rows // _BOXES, box=(rows % _BOXES)[:, None] * [10, 0, 10, 0] + [0, 0, 10, 10]),
    )
    with (folder / "matrix").open("wb") as file:

        def features(path, objects):
            file.write(values := random.standard_normal((len(objects), width), np.float32))
            return {tap: values}

        write_features(folder / "cache", annotations, features, recipe)
    indexing = seconds(lambda: RegionSearch(cache=folder / "cache", device="cpu"))
    search = RegionSearch(cache=folder / "cache", device="cpu")
    matrix = np.memmap(folder / "matrix", np.float32, "r", shape=(len(rows), width))
    model_directory, cpu = Pretrained.locate(recipe.source[TEXT_TOWER]).folder, torch.device("cpu")
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    model = SiglipTextModel.from_pretrained(model_directory, dtype=DTYPES[mixed_precision(cpu, "auto")])

    @torch.inference_mode()
    def find_with_peer(sentence):
        tokens = tokenizer([sentence], padding="max_length", return_tensors="pt").input_ids
        scores = matrix @ model(tokens).pooler_output[0].float().numpy()
        return np.argpartition(scores, -50)[-50:]

    # A new sentence each time, since their vectors are remembered.
    works = [lambda find=find: find(f"red umbrella {secrets.token_hex(6)}") for find in (search.find, find_with_peer)]
    for work in works:
        work()
    # After a product, OpenBLAS's threads spin, and would take the cores from whichever query follows at once.
    ours, theirs = median_seconds(*works, rounds=9, pause_seconds=0.5)
    shutil.rmtree(folder)
    details = {"regions": len(rows), "indexing_seconds": indexing}
    return compare(
        "search", "transformers and NumPy on a float32 memory map", 1 / ours, 1 / theirs, "queries/s", **details
    )
