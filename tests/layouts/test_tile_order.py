from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from cute_kernels.layouts.tile_order import TileOrder

few = st.integers(1, 3)


@given(st.integers(1, 7), st.integers(1, 9), st.integers(1, 10), few, few, few)
def test_visits_every_tile_once(rows, columns, band, phases, groups, splits):
    order = TileOrder.of(rows, columns, band, phases, groups, splits)
    visited = sorted(map(order.coordinate, range(order.count)))
    assert visited == list(product(*map(range, (rows, columns, phases, groups, splits))))


def test_a_wave_stays_within_a_band():
    wave = [TileOrder.of(64, 56, band=8).coordinate(index) for index in range(128)]
    assert ({tile.m for tile in wave}, {tile.n for tile in wave}) == (set(range(16)), set(range(8)))
