import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from roicache.cache_schema import InputError, boxes, masks
from roicache.runtime.pooling import plan_rois, pool_rois, roi_align

corners = st.lists(st.floats(-50, 400, width=32), min_size=4, max_size=4).map(lambda box: np.float32([box]))
sizes = st.tuples(st.integers(1, 300), st.integers(1, 300))


@pytest.mark.parametrize(
    ("layout", "written"),
    [("xyxy", [10, 20, 40, 60]), ("xywh", [10, 20, 30, 40]), ("cxcywh", [25, 40, 30, 40]), ("vrd", [20, 59, 10, 39])],
)
def test_layouts_give_one_box(layout, written):
    assert boxes.to_xyxy([written], layout).tolist() == [[10, 20, 40, 60]]
    assert boxes.to_xyxy([], layout).shape == (0, 4)


@given(corners, sizes)
def test_a_clipped_box_is_inside_has_a_pixel_and_stays(box, size):
    clipped = boxes.clip(box, size)
    assert clipped.dtype == np.float32
    assert (clipped >= 0).all() and (clipped[0, 2:] <= size).all() and (boxes.sizes(clipped) > 0.999).all()
    assert boxes.clip(clipped, size).tobytes() == clipped.tobytes()


@given(corners, corners)
def test_iou_agrees_with_torchvision(a, b):
    a, b = boxes.clip(a, (300, 300)), boxes.clip(b, (300, 300))
    expected = torchvision.ops.box_iou(torch.from_numpy(a), torch.from_numpy(b)).item()
    assert boxes.iou(a, b)[0] == boxes.iou(b, a)[0] == pytest.approx(expected, abs=1e-5)


def test_areas_beyond_float16_are_exact():
    assert boxes.areas(boxes.to_xyxy(np.float16([[0, 0, 1000, 1000]]), "xywh")) == 1e6


def test_roi_align_by_hand():
    ramp = torch.arange(16.0).view(4, 4, 1)
    assert roi_align(ramp, np.float32([[0, 0, 4, 4]]), 2).flatten().tolist() == [2.5, 4.5, 10.5, 12.5]


@given(st.lists(corners, min_size=1, max_size=4), st.sampled_from([0, 2]), st.booleans(), st.sampled_from([1, 2]))
def test_roi_align_agrees_with_torchvision(found, sampling_ratio, aligned, every):
    cells = boxes.clip(np.concatenate(found), (330, 200)) / 16
    features = torch.randn(11, 19, 3, generator=torch.Generator().manual_seed(0))
    ours = roi_align(features, cells, 6, sampling_ratio=sampling_ratio, aligned=aligned, every=every)
    theirs = torchvision.ops.roi_align(
        features.permute(2, 0, 1)[None], [torch.from_numpy(cells)], 6, 1, sampling_ratio, aligned
    )
    torch.testing.assert_close(ours, theirs.permute(0, 2, 3, 1)[:, ::every, ::every], atol=1e-4, rtol=0)


@given(st.lists(st.tuples(corners, st.integers(0, 2)), min_size=1, max_size=6), st.booleans())
def test_a_batch_pools_each_box_from_its_own_map_with_gradients(found, ragged):
    generator = torch.Generator().manual_seed(0)
    shapes = [(11, 19), (1, 4), (20, 7)] if ragged else [(11, 19)] * 3
    maps = [torch.randn(*shape, 3, generator=generator, requires_grad=True) for shape in shapes]
    cells = boxes.clip(np.concatenate([box for box, _ in found]), (330, 200)) / 16
    owners = np.array([owner for _, owner in found])
    rois = plan_rois(cells, owners, 4, map_sizes=np.array(shapes) if ragged else None)
    ours = pool_rois(torch.cat([values.flatten(0, 1) for values in maps]) if ragged else torch.stack(maps), rois)
    theirs = torch.cat(
        [
            torchvision.ops.roi_align(maps[owner].permute(2, 0, 1)[None], [torch.from_numpy(box[None])], 4, 1, 0, True)
            for box, owner in zip(cells, owners)
        ]
    ).permute(0, 2, 3, 1)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    weights = torch.randn(ours.shape, generator=generator)
    gradients = [torch.autograd.grad(pooled, maps, weights, materialize_grads=True) for pooled in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)


def test_masks_in_all_three_forms_overlap_as_worked_out_by_hand():
    size, pixels = np.array([6, 4]), np.zeros((4, 6), bool)
    pixels[:, :3] = True
    left = masks.encode_mask(pixels)
    assert masks.overlap(left, '{"size": [4, 6], "counts": [8, 16]}', size) == (4, 24)
    assert masks.overlap(left, "[[0, 0, 6, 0, 6, 2, 0, 2]]", size) == (6, 18)
    assert masks.overlap(left, "", size) == (0, 12)
    assert masks.decode_mask(left, 2 * size).sum() == 48


@pytest.mark.parametrize("mask", ["7", "[[[1], 2]]", '{"size": [4, 6]}', '{"size": [999999, 999999], "counts": "0"}'])
def test_a_malformed_mask_is_named(mask):
    with pytest.raises(InputError, match="neither COCO polygons nor RLE"):
        masks.decode_mask(mask, np.array([6, 4]))
