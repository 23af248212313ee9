"""The plain extraction script: `python -m benchmarks.stock_loop DATASET DATA DETECTOR LIMIT OUT`."""

import os
import sys
from pathlib import Path

import h5py

from roicache.cache_schema.selection import limit_images
from roicache.extract.backbones.rcnn.network import build_model
from roicache.extract.backbones.rcnn.spec import resolve
from roicache.extract.datasets import read_dataset
from roicache.extract.settings import ExtractSettings
from roicache.runtime.device import choose_device

from .stock import stock_features


def default_taps(spec):
    return ["roi512", "map"] if spec.is_vgg else ["c3", "c4"]


def annotated_images(settings):
    dataset = limit_images(read_dataset(settings.dataset, settings.data), settings.limit)
    for image_id, file in zip(dataset.images.id, dataset.images.file):
        if len(objects := dataset.objects_of(image_id)):
            yield image_id, Path(dataset.root, file), objects.box


def stock_loop(settings, out):
    spec = resolve(settings)
    model = build_model(spec).to(choose_device(settings.device))
    with h5py.File(out, "w") as file:
        for image_id, path, boxes in annotated_images(settings):
            for tap, values in stock_features(model, spec, path, boxes, default_taps(spec)).items():
                file[f"{image_id}/{tap}"] = values
        file.flush()
        os.fsync(file.id.get_vfd_handle())


if __name__ == "__main__":
    dataset, data, detector, limit, out = sys.argv[1:]
    stock_loop(ExtractSettings(dataset=dataset, data=data, detector=detector, limit=int(limit)), out)
