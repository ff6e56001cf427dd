"""TMA against values measured on Hopper, and against torch's slicing and unfolding."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from cute_kernels.layouts.tensor_map import Im2colMap, TiledMap
from tests.simulator import IllegalOperation, Misaligned, OutOfBounds, simulated_gpu

from .harness import kernel, launch, wait

HOPPER_LOADS = json.loads((Path(__file__).parents[2] / "data" / "im2col-vectors.json").read_text())["loads"]


def described(kind, tensor, **fields):
    strides = tuple(stride * tensor.element_size() for stride in tensor.stride()[-2::-1])
    fields = {"element_strides": (1,) * tensor.dim(), **fields}
    return kind(element="float32", extents=tuple(tensor.shape[::-1]), strides=strides, **fields), tensor


def braced(numbers):
    return "{" + ", ".join(map(str, numbers)) + "}"


def copy_in(instruction, size):
    return f"""setp.ne.u32 %p0, %t, 0; @%p0 ret;
        mbarrier.init.shared.b64 [%s+{size}], 1;
        mbarrier.arrive.expect_tx.shared.b64 _, [%s+{size}], {size};
        {instruction};
        {wait(f"%s+{size}", 0)}"""


COPY_OUT = "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
LOAD = "shared::cluster.global.mbarrier::complete_tx::bytes"


def loaded(source, shape, coordinates, offsets=None):
    """The bytes of shared memory after one load."""
    tile = torch.empty(shape)
    mode, last = ("tile", "") if offsets is None else ("im2col", f", {braced(offsets)}")
    load = f"cp.async.bulk.tensor.{len(coordinates)}d.{LOAD}.{mode} [%s], [%map, {braced(coordinates)}]"
    body = copy_in(f"{load}, [%s+{tile.nbytes}]{last}", tile.nbytes)
    body += f"cp.async.bulk.global.shared::cta.bulk_group [%tile], [%s], {tile.nbytes}; {COPY_OUT}"
    with simulated_gpu() as gpu:
        launch(gpu, kernel(body, "map tile"), [source, tile], shared_bytes=tile.nbytes + 8)
    return tile


def store(target, tile, coordinates, mode="tile", owner=None):
    body = copy_in(f"cp.async.bulk.{LOAD} [%s], [%tile], {tile.nbytes}, [%s+{tile.nbytes}]", tile.nbytes)
    body += f"cp.async.bulk.tensor.{len(coordinates)}d.global.shared::cta.{mode}.bulk_group "
    body += f"[%map, {braced(coordinates)}], [%s]; {COPY_OUT}"
    with simulated_gpu() as gpu:
        arguments = [target, tile, 0 if owner is None else owner]
        launch(gpu, kernel(body, "map tile owner"), arguments, shared_bytes=tile.nbytes + 8)


def numbered(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).view(shape)


@pytest.mark.parametrize("load", HOPPER_LOADS, ids=lambda load: "-".join(map(str, load["rows"][:6])))
def test_im2col_reproduces_hopper(load):
    images = numbered(load["images"], 4, 4, 1).repeat(1, 1, 1, 32)
    source = described(
        Im2colMap, images, lower=tuple(load["lower"]), upper=tuple(load["upper"]), channels=32, pixels=16
    )
    tile = loaded(source, (16, 32), (0, *(load["start"][axis] for axis in "whn")), load["offsets"])
    assert tile.tolist() == [[pixel] * 32 for pixel in load["rows"]]


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_strided_im2col_is_one_tap_of_a_convolution(axes):
    extents, strides, pads, taps, tap = (
        values[:axes] for values in [(7, 6, 5), (3, 1, 2), (2, 1, 0), (3, 2, 2), (2, 0, 1)]
    )
    images = numbered(2, *extents[::-1], 4)
    filters = torch.zeros(4, 1, *taps[::-1])
    filters[(..., *tap[::-1])] = 1
    pixels = getattr(F, f"conv{axes}d")(images.movedim(-1, 1), filters, None, strides[::-1], pads[::-1], groups=4)
    expected = F.pad(pixels.movedim(1, -1).reshape(-1, 4), (0, 4, 0, 128))[1:129]
    lower, upper = tuple(-pad for pad in pads), tuple(pad - size + 1 for pad, size in zip(pads, taps))
    steps = (1, *strides, 1)
    source = described(Im2colMap, images, lower=lower, upper=upper, channels=8, pixels=128, element_strides=steps)
    assert torch.equal(loaded(source, (128, 8), (0, lower[0] + strides[0], *lower[1:], 0), tap), expected)


def test_im2col_past_the_last_image_is_fill_and_outside_the_box_an_error():
    source = described(Im2colMap, numbered(2, 5, 4), lower=(0,), upper=(-1,), channels=4, pixels=8)
    assert not loaded(source, (8, 4), (0, 0, 2), [0]).any()
    with pytest.raises(IllegalOperation, match="bounding box"):
        loaded(source, (8, 4), (0, 4, 0), [0])


def test_a_box_overhangs_every_edge_of_a_permuted_tensor():
    tensor = numbered(3, 2, 4, 5, 8).permute(2, 0, 3, 1, 4)
    source = described(TiledMap, tensor, box=(16, 4, 5, 2, 2), element_strides=(1, 1, 2, 1, 1))
    expected = F.pad(tensor, (4, 4, 1, 1, 0, 2, 0, 1))[1:3, 2:4, 2:7:2]
    assert torch.equal(loaded(source, expected.shape, (-4, -1, 2, 2, 1)), expected)
    assert not loaded(source, expected.shape, (0, 0, 0, 0, 4)).any()


@pytest.mark.parametrize(
    ("span", "first_chunks"), [(32, [0, 0, 0, 0, 1, 1, 1, 1]), (64, [0, 0, 1, 1, 2, 2, 3, 3]), (128, list(range(8)))]
)
def test_swizzles_move_the_first_chunk_of_each_row_as_the_isa_pictures(span, first_chunks):
    tensor = torch.zeros(8, span // 4)
    tensor[:, 0] = 1
    tile = loaded(described(TiledMap, tensor, box=(span // 4, 8), swizzle=span), tensor.shape, (0, 0))
    assert (tile.argmax(dim=1) // 4).tolist() == first_chunks


def test_nan_fill_and_tfloat32_rounding():
    tensor = torch.tensor([[1 + 2**-12, 1 + 2**-11 + 2**-12, -1 - 2**-10, torch.inf]])
    source = described(TiledMap, tensor, box=(4, 2), driver_type="tfloat32", nan_fill=True)
    inside, outside = loaded(source, (2, 4), (0, 0))
    assert inside.tolist() == [1, 1 + 2**-10, -1 - 2**-10, torch.inf]
    assert outside.isnan().all()


def test_a_box_must_start_on_a_16_byte_boundary():
    with pytest.raises(Misaligned):
        loaded(described(TiledMap, numbered(2, 8), box=(4, 2)), (2, 4), (2, 0))


def test_a_store_clips_rows_exactly_and_columns_at_16_bytes():
    whole, tile = torch.zeros(4, 12), numbered(4, 12)
    target = described(TiledMap, whole[:3, :6], box=(12, 4))
    with pytest.raises(OutOfBounds):
        store(target, tile, (0, 0))
    store(target, tile, (0, 0), owner=whole)
    assert torch.equal(whole, F.pad(tile[:3, :8], (0, 4, 0, 1)))
    with pytest.raises(IllegalOperation, match="negative"):
        store(target, tile, (0, -1))


def test_an_im2col_store_wraps_rows_and_stops_after_the_last_image():
    images, tile = torch.zeros(2, 2, 3, 4), numbered(16, 4)
    target = described(Im2colMap, images, lower=(0, 0), upper=(0, 0), channels=4, pixels=16)
    store(target, tile, (0, 2, 0, 0), "im2col_no_offs")
    assert torch.equal(images.view(12, 4), F.pad(tile[:10], (0, 0, 2, 0)))
