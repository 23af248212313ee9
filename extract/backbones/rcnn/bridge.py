"""Runs MMDetection without mmcv's compiled ops: NMS and RoIAlign come from torchvision."""

import contextlib
import functools
import importlib.machinery
import importlib.util
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from roicache.runtime.errors import RoicacheError

if TYPE_CHECKING:
    from torch import Tensor


class MissingOpError(RoicacheError):
    pass


def package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise RoicacheError(
            f"This command needs {name}. Install roicache's `extract` extra: pip install '.[extract]' in a clone."
        )
    return Path(spec.origin).parent


@functools.cache
def config_class() -> Any:
    """mmengine's `Config`, able to follow `mmdet::` paths without pkg_resources."""
    for name in ("mmdet", "mmcv", "mmengine", "torchvision"):
        package_folder(name)
    try:
        import cv2  # noqa: F401
    except ImportError as error:
        raise RoicacheError(
            f"OpenCV does not load ({error}). On a machine without a display, run: "
            "pip uninstall -y opencv-python && pip install --force-reinstall --no-deps opencv-python-headless"
        ) from None
    from mmengine.config import config, utils

    for module in (config, utils):
        module.get_installed_path = lambda package: str(package_folder(package))
        module.is_installed = lambda package: importlib.util.find_spec(package) is not None
    return config.Config


class _TorchvisionOps(types.ModuleType):
    def __init__(self, reason: str) -> None:
        super().__init__("mmcv._ext")
        self.__spec__, self._reason = importlib.machinery.ModuleSpec("mmcv._ext", None), reason

    @staticmethod
    def nms(boxes: "Tensor", scores: "Tensor", iou_threshold: float, offset: int) -> "Tensor":
        from torchvision.ops import nms

        return nms(boxes + boxes.new_tensor([0, 0, offset, offset]) if offset else boxes, scores, iou_threshold)

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*args: object, **kwargs: object) -> NoReturn:
            raise MissingOpError(
                f"This detector needs mmcv's compiled op `{name}`, and those do not load ({self._reason}). "
                "Only NMS and RoIAlign run without them."
            )

        return missing


@functools.cache
def load_mmdetection() -> None:
    """Import MMDetection and register its modules and ours. A compiled mmcv that works is left as it is."""
    config_class()
    with warnings.catch_warnings(action="ignore"):
        try:
            importlib.import_module("mmcv._ext")
        except ImportError as error:  # absent, or built for another PyTorch
            sys.modules["mmcv._ext"] = _TorchvisionOps(str(error))
            importlib.import_module("mmcv.ops.roi_align").roi_align = _roi_align  # type: ignore[attr-defined]
        from mmengine.utils.dl_utils import misc

        misc.pkgutil = types.SimpleNamespace(find_loader=_find_loader)  # Python 3.14 has none
        try:
            import mmdet.models  # noqa: F401
        except AssertionError as error:  # its check of mmcv's and mmengine's versions
            raise RoicacheError(f"MMDetection does not load: {error}") from None
        from . import vgg  # noqa: F401


@contextlib.contextmanager
def mmdetection() -> Iterator[None]:
    """Makes mmdet mmengine's default scope, with a quiet logger. Afterwards mmengine's globals are as they were."""
    load_mmdetection()
    from mmengine import DefaultScope, MessageHub, MMLogger
    from mmengine.visualization import Visualizer

    before = {kind: kind._instance_dict for kind in (DefaultScope, MMLogger, MessageHub, Visualizer)}
    try:
        for kind, instances in before.items():
            kind._instance_dict = type(instances)()
        DefaultScope.get_instance("roicache", scope_name="mmdet")
        MMLogger.get_instance("roicache", log_level="ERROR")
        yield
    finally:
        for kind, instances in before.items():
            kind._instance_dict = instances


def _find_loader(name: str) -> object:
    return (spec := importlib.util.find_spec(name)) and spec.loader


def _roi_align(
    maps: "Tensor", rois: "Tensor", size: tuple[int, int], scale: float, sampling_ratio: int, mode: str, aligned: bool
) -> "Tensor":
    from torchvision.ops import roi_align

    if mode != "avg":
        raise MissingOpError(f"This detector needs mmcv's compiled op `roi_align` with pool_mode={mode!r}.")
    return roi_align(maps, rois, size, scale, sampling_ratio, aligned)
