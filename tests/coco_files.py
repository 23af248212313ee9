"""Small COCO exports, written for one test."""

import json

from PIL import Image

CATEGORIES = {1: "cat", 2: "dog"}
BOXES = ([2, 4, 20, 16], [30, 10, 24, 30])  # a cat and a dog
CORNERS = [[2, 4, 22, 20], [30, 10, 54, 40]]


def photos(root, *paths):
    for shade, path in enumerate(paths):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (64, 48), (shade, len(path), 0)).save(root / path)


def instances(path, files, first_id=1, categories=CATEGORIES, changes=({}, {})):
    """Each file has a cat and a dog. `files` are names, or whole entries."""
    entries = [file if isinstance(file, dict) else {"file_name": file} for file in files]
    images = [{"id": n, "width": 64, "height": 48, **entry} for n, entry in enumerate(entries, first_id)]
    objects = [
        {"image_id": image["id"], "category_id": category, "bbox": box, **change}
        for image in images
        for category, box, change in zip(list(categories)[-2:], BOXES, changes)
    ]
    content = {
        "images": images,
        "annotations": [{"id": n, **each} for n, each in enumerate(objects, first_id)],
        "categories": [{"id": n, "name": name} for n, name in categories.items()],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def labels(dataset):
    return [dataset.categories[category] for category in dataset.objects.category]
