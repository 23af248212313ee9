"""`extract --backbone`, from files to a committed cache, against the loop that one would write with transformers."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.ops import roi_align
from transformers import AutoImageProcessor, AutoModel, Dinov2Config, Dinov2Model, SiglipVisionConfig, SiglipVisionModel

from roicache.cache_schema import Cache
from roicache.extract.backbones.hub.spec import resolve_backbone
from roicache.extract.extraction import extract
from roicache.extract.settings import ExtractSettings
from roicache.runtime.device import DTYPES, choose_device, computing_on
from roicache.runtime.files import sync
from roicache.runtime.threads import usable_cores

from .timing import compare, median_seconds

DINOV2 = "hf://facebook/dinov2-small"
SIGLIP = "hf://google/siglip-base-patch16-224"


def write_seeded_dinov2(folder):
    """DINOv2-small's shape with random weights, for a machine that cannot download. Returns the source."""
    torch.manual_seed(0)
    Dinov2Model(Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)).save_pretrained(folder)
    preprocessing = {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 256}}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(preprocessing))
    return str(folder)


def write_seeded_siglip(folder):
    """The vision tower of SigLIP-base with random weights. Returns the source."""
    torch.manual_seed(0)
    SiglipVisionModel(SiglipVisionConfig()).save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text(json.dumps({"image_processor_type": "SiglipImageProcessor"}))
    return str(folder)


class _Photos:
    def __init__(self, dataset, spec):
        self.dataset, self.spec = dataset, spec

    def __getitem__(self, row):
        image = Image.open(Path(self.dataset.root, self.dataset.images.file[row])).convert("RGB")
        boxes = self.dataset.objects.box[self.dataset.objects_by_image[row]]
        if self.spec.pool == "crop":
            corners = np.hstack([np.floor(boxes[:, :2]), np.ceil(boxes[:, 2:])]).tolist()
            crops = [image.crop(box).resize(self.spec.size, Image.Resampling.BICUBIC) for box in corners]
            return torch.from_numpy(np.stack(crops)), torch.from_numpy(boxes)
        resized = image.resize(self.spec.input_size(*image.size), Image.Resampling.BICUBIC)
        return torch.from_numpy(np.array(resized))[None], torch.from_numpy(
            boxes * np.tile(resized.size, 2) / np.tile(image.size, 2)
        ).float()


def _collate(items):
    return torch.cat([pixels for pixels, _ in items]), [boxes for _, boxes in items]


@torch.inference_mode()
def library_loop(dataset, rows, spec, precision, device, path):
    """Batches of one size from a DataLoader, 16 bits where we use them, and float16 into HDF5."""
    folder, dtype, is_cpu = spec.pretrained().folder, DTYPES[precision], device.type == "cpu"
    is_crop = spec.pool == "crop"
    model = (SiglipVisionModel if is_crop else AutoModel).from_pretrained(folder, dtype=dtype).to(device)
    processor = AutoImageProcessor.from_pretrained(folder)
    mean, std = (255 * torch.tensor(values, device=device) for values in (processor.image_mean, processor.image_std))
    by_size, size, patch = {}, (8 if is_cpu else 64) // (4 if is_crop else 1), model.config.patch_size
    for row in rows:
        by_size.setdefault(spec.input_size(*dataset.images.size[row].tolist()), []).append(row)
    batches = [alike[at : at + size] for alike in by_size.values() for at in range(0, len(alike), size)]
    options = {} if is_cpu else {"num_workers": min(usable_cores(), 8), "pin_memory": True}
    loader = DataLoader(_Photos(dataset, spec), batch_sampler=batches, collate_fn=_collate, **options)
    with h5py.File(path, "w") as file, computing_on(device):
        for batch, (pixels, boxes) in zip(batches, loader):
            inputs = ((pixels.to(device, non_blocking=True) - mean) / std).permute(0, 3, 1, 2).to(dtype)
            if is_crop:
                pooled = model(inputs).pooler_output[..., None, None]
            else:
                patches = model(inputs).last_hidden_state[:, 1:].float().mT
                cells = patches.unflatten(2, (pixels.shape[1] // patch, pixels.shape[2] // patch))
                pooled = roi_align(cells, [each.to(device) for each in boxes], 7, 1 / patch, aligned=True)
            for row, values in zip(batch, pooled.permute(0, 2, 3, 1).half().cpu().split(list(map(len, boxes)))):
                file[str(row)] = values.numpy()
    sync(path)


def bench_backbone(name, data, folder, images, source, pool, rounds=3, device="auto"):
    """On a RefCOCO folder. Both sides load the model. The cosine is of what we store, with the library's fp32."""
    cache, peer_file, chosen = Path(folder, "backbone"), Path(folder, "backbone.h5"), choose_device(device)
    backbone = {"taps": "hub", "backbone": (f"hub={source}",), "pool": pool}
    settings = ExtractSettings(
        dataset="refcoco", data=str(data), cache=str(cache), limit=images, device=device, **backbone
    )

    def from_nothing():
        shutil.rmtree(cache, ignore_errors=True)
        extract(settings)

    from_nothing()
    stored, spec = Cache(cache), resolve_backbone("hub", source, pool)
    dataset, precision = stored.annotations("refcoco"), stored.recipes["hub"].precision
    rows = [row for row, objects in enumerate(dataset.objects_by_image) if len(objects)]
    sample = rows[:: max(len(rows) // 8, 1)]
    library_loop(dataset, sample, spec, "fp32", chosen, peer_file)
    with h5py.File(peer_file) as file:
        exact = np.concatenate([file[str(row)] for row in sample])
    ours = stored.read("hub", dataset.objects.region[np.concatenate([dataset.objects_by_image[row] for row in sample])])
    cosine = torch.cosine_similarity(*(torch.from_numpy(each).flatten(1).float() for each in (ours, exact))).mean()
    times = median_seconds(
        from_nothing, lambda: library_loop(dataset, rows, spec, precision, chosen, peer_file), rounds=rounds
    )
    shutil.rmtree(cache)
    peer_file.unlink()
    peer = f"batched transformers loop with {'Pillow crops' if pool == 'crop' else 'RoIAlign'}"
    details = {"images": len(rows), "precision": precision, "cosine": f"{cosine:.5f}"}
    return compare(name, peer, *(len(rows) / time for time in times), "images/s", **details)
