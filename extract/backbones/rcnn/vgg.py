"""VGG16 up to conv5_3, which MMDetection does not offer as a backbone."""

from mmcv.cnn import VGG
from mmdet.registry import MODELS
from torch import Tensor


@MODELS.register_module()
class VGG16Trunk(VGG):
    def __init__(self, frozen_stages: int = 2) -> None:
        super().__init__(16, out_indices=(4,), frozen_stages=frozen_stages, with_last_pool=False)

    def forward(self, images: Tensor) -> tuple[Tensor]:
        return (self.features(images),)
