"""Image modes, frames and limits."""

import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from support import edited_json, features_of, run_extract

from roicache.cache_schema import Cache, InputError
from roicache.cache_schema.pixels import content_key, load_pixels
from roicache.extract.datasets import read_dataset
from roicache.extract.datasets import scanning as images


@pytest.mark.parametrize(
    ("mode", "suffix"), [("L", "png"), ("CMYK", "tif"), ("P", "gif"), ("RGBA", "png"), ("LA", "png"), ("I;16", "png")]
)
def test_other_image_modes_give_the_same_pixels(mode, suffix, tmp_path):
    grey = np.arange(0, 240, dtype=np.uint8).reshape(12, 20)
    image = Image.fromarray(grey.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(grey).convert(mode)
    image.save(path := tmp_path / f"image.{suffix}")
    np.testing.assert_array_equal(load_pixels(path), np.dstack([grey] * 3))


def write_deep_png(path, values):
    """Pillow cannot write 16-bit colour."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize("kind", ["u2.png", ">u2.tif", "i4.tif", "f4.tif", "2.png", "3.png", "4.png"])
def test_deep_images_keep_their_contrast(kind, tmp_path):
    grey = np.repeat([0, 51, 204, 255], 900).reshape(60, 60)
    values, path, layout = 7700 + grey / 51, tmp_path / f"a{kind[-4:]}", kind[:-4]
    values[0, 0], values[-1, -1] = 0, 65535  # a dead and a hot pixel
    if layout.isdigit():
        write_deep_png(path, np.dstack([values] * int(layout)))
    else:
        Image.fromarray((values / 1e6 if layout == "f4" else values).astype(layout)).save(path)
    np.testing.assert_array_equal(load_pixels(path), np.dstack([grey] * 3))


def test_a_deep_image_gets_a_new_key_and_its_old_key_keeps_its_pixels(tmp_path):
    Image.fromarray(np.uint16([[7700, 7790]])).save(path := tmp_path / "a.png")
    old_key, dataset, status = content_key(path.read_bytes()), read_dataset("images", tmp_path), path.stat()
    scanner, old_stamp = images.Scanner(), f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
    scanner.remember(dataset.root, dataset.images.replace(key=[old_key], size=[(2, 1)], stamp=[old_stamp]))
    (key,) = scanner.scan(dataset).images.key
    assert load_pixels(path, old_key)[0, :, 0].tolist() == [30, 30]
    assert load_pixels(path, key)[0, :, 0].tolist() == [0, 255]


def test_the_stated_size_picks_the_exif_frame_and_a_wrong_one_is_counted(data, tiny, tmp_path):
    run_extract(data, tmp_path / "clean", tiny)
    exif = Image.Exif()
    exif[0x0112] = 6
    for number, turn in ((1, 90), (2, 0)):  # 1 is annotated upright, 2 as stored
        Image.open(path := data / f"images/{number}.jpg").rotate(turn, expand=True).save(path, "png", exif=exif)
    Image.open(data / "images/4.jpg").resize((64, 48)).save(data / "images/4.jpg")
    with edited_json(data / "refcoco/instances.json") as coco:
        coco["images"][2] |= {"width": 500, "height": 500}
    summary = run_extract(data, tmp_path / "c", tiny)
    for number in (1, 2, 3):
        np.testing.assert_allclose(
            features_of(tmp_path / "c", number), features_of(tmp_path / "clean", number), rtol=0.07, atol=1e-3
        )
    assert summary.wrong_stated_sizes == 1 and "boxes do not fit" in summary.failed["refcoco/4"]


def test_extreme_images_work_and_limits_hold(tiny, tmp_path, monkeypatch):
    sizes = {1: (1, 1), 2: (6000, 2), 3: (2, 6000), 4: (300, 200), 5: (50, 50), 6: (700, 700)}
    for number, size in sizes.items():
        Image.new("RGB", size, (number * 30, 9, 99)).save(tmp_path / f"{number}.png")
    found = [(1, [0, 0, 1, 1]), (2, [10, 0, 5000, 2]), (3, [0, 5, 0, 0]), (6, [0, 0, 9, 9])]
    found += [(4, [n % 250, n // 250, 60, 400]) for n in range(1000)]
    coco = {
        "images": [{"id": n, "file_name": f"{n}.png", "width": w, "height": h} for n, (w, h) in sizes.items()],
        "annotations": [
            {"id": n, "image_id": image, "category_id": 1, "bbox": box} for n, (image, box) in enumerate(found)
        ],
        "categories": [{"id": 1, "name": "thing"}],
    }
    (tmp_path / "instances.json").write_text(json.dumps(coco))
    monkeypatch.setattr("roicache.cache_schema.pixels.MAX_PIXELS", 400_000)
    summary = run_extract(tmp_path, tmp_path / "c", tiny, "custom", detect=True)
    assert list(summary.failed) == ["custom/6"] and "limit" in summary.failed["custom/6"]
    regions = (cache := Cache(tmp_path / "c")).annotations("custom").objects.region
    assert np.isfinite(values := cache.read("c4", regions[regions >= 0])).all() and len(values) == 1003
    monkeypatch.setattr(images, "MAX_BOXES", 999)
    with pytest.raises(InputError, match="1,000 boxes; the limit is 999"):
        run_extract(tmp_path, tmp_path / "c", tiny, "custom")
