"""What a competent user would write for a ResNet C4: folded batch norm, channels last, batches and 16 bits."""

import itertools
import os

import h5py
import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.ops import roi_align

from roicache.extract.backbones.rcnn.network import build_model
from roicache.extract.backbones.rcnn.spec import resolve
from roicache.runtime.device import DTYPES, choose_device
from roicache.runtime.threads import usable_cores

from .stock_loop import annotated_images


class _Batches(Dataset):
    """Of photos that have one size once they are resized and padded as the config says."""

    def __init__(self, settings, spec, batch_size):
        photos = []
        for image_id, path, boxes in annotated_images(settings):
            with Image.open(path) as image:
                size = spec.resized(*image.size)
                photos.append(
                    (spec.with_padding(*size), size, image_id, path, boxes * np.tile(np.divide(size, image.size), 2))
                )
        photos.sort(key=lambda photo: photo[0])
        groups = [list(alike) for _, alike in itertools.groupby(photos, lambda photo: photo[0])]
        self.batches = [alike[at : at + batch_size] for alike in groups for at in range(0, len(alike), batch_size)]

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, number):
        import cv2

        padded_sizes, sizes, ids, paths, boxes = zip(*self.batches[number])
        pixels = np.zeros((len(ids), *padded_sizes[0][::-1], 3), np.uint8)
        for slot, size, path in zip(pixels, sizes, paths):
            slot[: size[1], : size[0]] = cv2.resize(cv2.imread(str(path), cv2.IMREAD_IGNORE_ORIENTATION | 1), size)
        rois = np.concatenate([np.insert(own, 0, row, axis=1) for row, own in enumerate(boxes)], dtype=np.float32)
        return ids, [len(own) for own in boxes], torch.from_numpy(pixels), torch.from_numpy(rois)


def tuned_loop(settings, precision, out):
    spec, device, dtype = resolve(settings), choose_device(settings.device), DTYPES[precision]
    model, is_gpu = build_model(spec).to(device), device.type == "cuda"
    from mmcv.cnn import fuse_conv_bn

    trunk, head = (
        fuse_conv_bn(part).to(dtype, memory_format=torch.channels_last)
        for part in (model.backbone, model.roi_head.shared_head)
    )
    statistics = model.data_preprocessor
    # On a CPU a larger batch only leaves the cache, and more workers only take the network's cores.
    workers = min(usable_cores(), 8) if is_gpu else max(usable_cores() // 8, 1)
    batches = DataLoader(_Batches(settings, spec, 16 if is_gpu else 2), None, num_workers=workers, pin_memory=is_gpu)
    with h5py.File(out, "w") as file, torch.inference_mode():
        for ids, counts, pixels, rois in batches:
            pixels, rois = (tensor.to(device, non_blocking=True) for tensor in (pixels, rois))
            images = (pixels.flip(3) if statistics._channel_conversion else pixels).permute(0, 3, 1, 2)
            (level,) = trunk(((images - statistics.mean) / statistics.std).to(dtype, memory_format=torch.channels_last))
            level = level.to(torch.float32, memory_format=torch.contiguous_format)
            c3, crops = (roi_align(level, rois, size, 1 / 16, aligned=True) for size in (7, 14))
            c4 = head(crops.to(dtype, memory_format=torch.channels_last))
            for tap, values in (("c3", c3), ("c4", c4)):
                for image_id, own in zip(ids, values.permute(0, 2, 3, 1).half().cpu().split(counts)):
                    file[f"{image_id}/{tap}"] = own.numpy()
        file.flush()
        os.fsync(file.id.get_vfd_handle())
