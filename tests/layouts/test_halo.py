"""The halo view names the inputs that the convolution's definition does."""

from itertools import product
from math import prod
from random import Random

import pytest

from cute_kernels.layouts.halo import MAX_BOX_EXTENT, STRIP, Halo, HaloView
from cute_kernels.layouts.im2col import Axis, Im2colView, Walk


@pytest.mark.parametrize("seed", range(24))
def test_every_output_is_in_one_tile_and_reads_its_taps(seed):
    random, rank, backward = Random(seed), 1 + seed % 3, seed % 2 == 1
    axes = []
    for limit in {1: (400,), 2: (35, 11), 3: (18, 5, 3)}[rank]:
        extent, outputs, taps, dilation = (random.randint(1, most) for most in (limit, limit, 3, 4))
        axes.append(Axis(extent, outputs, taps, 1, dilation, random.randint(-2, 9)))
    walks = [(Walk.backward if backward else Walk.forward)(axis) for axis in axes]
    outputs = [walk.outputs for walk in walks]
    halo = Halo(16 if rank == 1 else 4, *zip(*((axis.taps, axis.dilation) for axis in axes)), backward)
    view, matrix = HaloView.of(halo, outputs, outputs), Im2colView.of(walks, 2, 8)
    assert max(halo.box) <= MAX_BOX_EXTENT

    written = []
    for tile in range(2 * prod(count.divisor for count in view.tiles)):
        corner, image = view.patch(halo, tile)
        for strip, pixel in product(range(halo.strips), range(STRIP)):
            position = halo.output(corner, strip, pixel)
            flat, inside = view.destination(position, image)
            written += [flat] * inside
            across, down, plane = (random.randrange(halo.taps_along(axis)) for axis in range(3))
            row = halo.row(halo.line(strip, down), pixel, across)
            read, tap = (
                halo.input(halo.origin(matrix, corner, plane), row),
                matrix.tap(halo.column(matrix, (across, down, plane), 5)),
            )
            assert 0 <= row < halo.rows and tap.channel == 5
            rest = tap.filter
            for axis, output, input in zip(axes, position, read, strict=True):
                rest, r = divmod(rest, axis.taps)
                assert (input - output) * (-1 if backward else 1) == r * axis.dilation - axis.padding
    assert sorted(written) == list(range(2 * prod(outputs)))
