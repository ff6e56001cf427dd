"""The im2col view of one axis, cut into strips: a few outputs, spaced so that their windows share pixels."""

from typing import NamedTuple

from .arithmetic import Index
from .im2col import Walk


class Ruler(NamedTuple):
    """From (phase, strip, pixel) to a position along a line. Under dilation, strips of several phases interleave."""

    origin: Index
    per_phase: Index
    per_strip: Index
    step: Index  # between the pixels of one strip
    extent: Index

    def under(self, walk: Walk, step: int) -> "Ruler":
        """Where the windows of these outputs start in the image. Their pixels lie on a lattice of this step."""
        origin = walk.position(self.origin, 0)
        per_phase, per_strip = (walk.position(self.origin + move, 0) - origin for move in self[1:3])
        return Ruler(origin, per_phase, per_strip, step, walk.extent)
