"""The order in which a persistent grid takes a GEMM's tiles."""

from typing import NamedTuple

from .arithmetic import Index, choose
from .fast_divmod import INDEX_LIMIT, FastDivmod, unravel


class TileCoordinate(NamedTuple):
    m: Index
    n: Index
    phase: Index
    group: Index
    split: Index


class TileOrder(NamedTuple):
    """Phases vary fastest, since they read the same pixels; groups and splits, which share nothing, vary slowest.

    Between them, tiles go down bands of a few columns, so that one wave covers a squarish patch of the result and the
    band's columns of B stay in L2.
    """

    count: Index
    phases: FastDivmod
    tiles: FastDivmod  # of one phase, group and split
    groups: FastDivmod
    band_tiles: FastDivmod
    band_width: FastDivmod
    last_band_width: FastDivmod
    whole_bands: Index

    @classmethod
    def of(cls, rows: int, columns: int, band: int, phases: int = 1, groups: int = 1, splits: int = 1) -> "TileOrder":
        count, band = rows * columns * phases * groups * splits, min(band, columns)
        if count >= INDEX_LIMIT:
            raise ValueError(f"a launch has under 2^31 tiles, not {count}")
        extents = (phases, rows * columns, groups, rows * band, band, columns % band or band)
        phase, tile, group, band_tiles, width, last_width = map(FastDivmod.of, extents)
        return cls(count, phase, tile, group, band_tiles, width, last_width, columns // band)

    def coordinate(self, index: Index) -> TileCoordinate:
        phase, tile, group, split = unravel(index, (self.phases, self.tiles, self.groups))
        band, tile = self.band_tiles.divmod(tile)
        is_whole = band < self.whole_bands
        width = FastDivmod(*(choose(is_whole, *pair) for pair in zip(self.band_width, self.last_band_width)))
        m, n = width.divmod(tile)
        return TileCoordinate(m, band * self.band_width.divisor + n, phase, group, split)
