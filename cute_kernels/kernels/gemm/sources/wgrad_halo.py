"""The source of a weight gradient with a halo: for each K step, one tile of the image and one of the gradient."""

import cutlass
from cutlass import Int32, Uint32

from ....layouts.arithmetic import Index, choose
from .. import tma
from ..ring import Cursor
from ..scheduler import Tile
from .source import Source


class WgradHaloSource(Source):
    """Tiles are counted down the image's lines, and along the gradient's other axes.

    The splits take the tiles in turn, so that they share those at the top and the bottom, which are slower.
    """

    @property
    def splits(self) -> Index:
        return self.arguments.order.tiles.divmod(self.arguments.order.count)[0]

    def tile(self, index: Index) -> Tile:
        tile, most = self.scheduler.tile(index), self.arguments.split_steps
        has_last = (most - 1) * self.splits + tile.split < self.arguments.steps
        return tile._replace(first_step=0, steps=choose(has_last, most, most - 1))

    def corner(self, split: Index, step: Index) -> tuple[Index, ...]:
        """Where the pixels of a split's K step start."""
        assert self.spec.wgrad_halo is not None and self.arguments.halo is not None
        return self.arguments.halo.view.corner(self.spec.wgrad_halo, step * self.splits + split)

    def produce(self, warp: Int32) -> None:
        cutlass.if_generate(warp == 0, lambda: self.fill_ring(warp))

    def load_stage(self, tile: Tile, step: Index, cursor: Cursor, warp: Int32) -> None:
        spec, halo, arguments, view = self.spec, self.spec.wgrad_halo, self.arguments, tile.im2col
        assert halo is not None and view is not None
        ring, pixel = self.shared.ring("operands"), list(self.corner(tile.split, step))
        ring.expect(cursor, spec.a_stage.nbytes + spec.b_stage.nbytes)
        barrier = ring.full(cursor.stage)
        if halo.axes > 1:
            pixel[1] += halo.first_line(-view.axes[1].lower)
        # The atoms were traced with eight rows. The tensor maps have the boxes' true extents.
        for deep in range(halo.taps_along(2)):
            corner = view.matrix[tuple(pixel), halo.tap(tile.row * spec.a.run, (0, 0, deep)), 0]
            tma.load(arguments.a, corner, self.shared.a.rows(cursor.stage, deep * halo.rows, 8), barrier)
        if halo.axes > 1:  # the gradient starts at the row that reads the tile's first line under the last tap
            pixel[1] -= halo.reach
        feature = Int32(Uint32(tile.n) // halo.taps_along(1))
        tma.load(arguments.b, (feature, *pixel), self.shared.b.rows(cursor.stage, 0, 8), barrier)
