"""The GEMM's mainloops, by name: what each can multiply, which warps it takes, and how it spends their registers.

`kernels/gemm/kernel.py` names the class that holds each one's code.
"""

from typing import Any, Protocol

from ..architectures import Architecture

WARPGROUP = 128  # threads
SLAB = 64  # the rows that a warpgroup multiplies at once
MMA_K_BYTES = 32


class TileFacts(Protocol):
    """What a mainloop reads of its spec."""

    @property
    def tile_n(self) -> int: ...
    @property
    def consumer_rows(self) -> int: ...
    @property
    def mma_steps(self) -> int: ...
    @property
    def element_bytes(self) -> int: ...
    @property
    def transposes(self) -> tuple[bool, bool]: ...
    @property
    def gathers(self) -> bool: ...


class Mainloop:
    """One producer warpgroup feeds two consumers, which keep their accumulators in registers."""

    name: str
    opcode: str  # of its MMAs, in SASS
    consumers = 2  # warpgroups that finish tiles
    threads = (1 + consumers) * WARPGROUP

    def runs_on(self, arch: Architecture) -> bool:
        raise NotImplementedError

    def can_transpose(self, dtype: str) -> bool:
        """Whether it reads an operand whose M or N is contiguous."""
        return True

    def rules(self, tile: TileFacts) -> dict[str, bool]:
        """What it asks of a spec, and whether each holds."""
        return {}

    def ownership(self, columns: int) -> tuple[Any, Any]:
        """The shape and strides of the CuTe layout from (thread, value) to a chunk's `row + 64 * column`.

        A quad of lanes spans 8 columns, and a warp 16 rows.
        """
        return ((4, 8, 4), (2, 2, columns // 8)), ((2 * SLAB, 1, 16), (SLAB, 8, 8 * SLAB))

    def accumulators(self, tile: TileFacts) -> int:
        """Registers of a consumer's thread."""
        return tile.consumer_rows * tile.tile_n // WARPGROUP

    def fragment_registers(self, tile: TileFacts) -> int:
        """Those that a consumer needs beside its accumulators while it multiplies."""
        return 0

    def register_budget(self, tile: TileFacts) -> int:
        """For accumulators, fragments and epilogue operands. Addresses take the rest of a consumer's share."""
        return 128 if tile.gathers else 208

    def register_split(self, tile: TileFacts) -> tuple[int, int] | None:
        """setmaxnreg targets for the producer and the consumers, out of the 3 x 168 that the CTA starts with."""
        if tile.gathers:  # such a producer needs its own 168
            return None
        (transposes_a, transposes_b), large = tile.transposes, self.accumulators(tile) > 160
        if transposes_a and not large:
            return 72, 216  # a wgrad step may be a dozen boxes, and the producer holds their coordinates
        return (24, 240) if large and not transposes_b else (40, 232)


class Wgmma(Mainloop):
    """Asynchronous warpgroup MMAs that read both operands from shared memory."""

    name, opcode = "wgmma", "HGMMA"

    def runs_on(self, arch: Architecture) -> bool:
        return arch.wgmma

    def can_transpose(self, dtype: str) -> bool:
        return dtype in ("bfloat16", "float16")


class WarpMma(Mainloop):
    """Warp MMAs on one register fragment of each operand, or on two that rotate."""

    opcode = "HMMA"

    def __init__(self, name: str, buffers: int) -> None:
        self.name, self.buffers = name, buffers

    def runs_on(self, arch: Architecture) -> bool:
        return True

    def rules(self, tile: TileFacts) -> dict[str, bool]:
        return {"the fragments rotate a whole number of times a step": tile.mma_steps % self.buffers == 0}

    def fragment_registers(self, tile: TileFacts) -> int:
        fragments = self.buffers * (tile.tile_n // 4 + tile.consumer_rows // 16)
        # A transposed operand is swizzled along M or N, so its fragments' addresses share no base.
        addresses = 4 * tile.element_bytes * sum(tile.transposes)
        given_to_the_producer = 16 * tile.transposes[0]
        return fragments + addresses + given_to_the_producer


WGMMA, MMA_DOUBLE, MMA_SINGLE = Wgmma(), WarpMma("mma_double", 2), WarpMma("mma_single", 1)
MAINLOOPS: dict[str, Mainloop] = {each.name: each for each in (WGMMA, MMA_DOUBLE, MMA_SINGLE)}  # the fastest first
