"""The bias view: from (m, n) to n, the same for every row."""

from typing import NamedTuple

from .arithmetic import Index, choose


class BiasView(NamedTuple):
    """One group's channels, in vectors. The tensor must hold the last vector whole."""

    last_vector: Index  # its first channel
    group_stride: Index

    @classmethod
    def of(cls, channels: int, vector: int, group_stride: int = 0) -> "BiasView":
        if channels < 1 or group_stride % vector:
            raise ValueError(f"{channels} channels, {group_stride} apart, cannot be read in vectors of {vector}")
        return cls((channels - 1) // vector * vector, group_stride)

    def coordinate(self, row: Index, channel: Index, group: Index = 0) -> tuple[Index, Index, Index]:
        """A vector past the channel count reads the last one again: no branch, and the store clips what it feeds."""
        return row, choose(channel < self.last_vector, channel, self.last_vector), group

    @property
    def strides(self) -> tuple[Index, Index, Index]:
        return 0, 1, self.group_stride
