"""The implicit GEMM: persistent, warp-specialised, and composed of a source of A, a mainloop and a map of rows.

warp 0        source -> ring of stages --+--> warpgroup 1: mainloop -> epilogue -> rows of the result
                                         +--> warpgroup 2: mainloop -> epilogue -> rows of the result
warps 1, 2    residual chunks -> a ring for each consumer ----------------^

Warp 3, and any warpgroup after the consumers, are the source's and the mainloop's to use.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, const_expr
from cutlass.cute.nvgpu import cpasync

from ...layouts.arithmetic import Index, within
from ...specs.gemm import GemmSpec
from ...specs.gemm_arguments import GemmArguments
from ...specs.mainloops import WARPS
from ..types import keep_parameters
from .arguments import example_arguments, with_atoms
from .epilogue.chunks import chunks_of
from .epilogue.epilogue import GemmEpilogue, Progress
from .epilogue.operands import ResidualRing
from .mainloops.bundles import BundleMainloop
from .mainloops.fragments import DoubleBuffered, SingleBuffered
from .mainloops.halo import HaloWarpMma, HaloWgmma
from .mainloops.mainloop import Mainloop
from .mainloops.tcgen05 import Tcgen05Mainloop
from .mainloops.wgmma import WgmmaMainloop
from .mainloops.wgrad_halo import WgradMainloop, WgradWgmma
from .ring import Cursor
from .rows import MatrixRows, PhaseRows, Rows, StripRows, TapRows
from .shared import Shared
from .sources.halo import HaloSource
from .sources.loaders import LoaderSource
from .sources.patch import PatchSource
from .sources.source import Source
from .sources.wgrad_halo import WgradHaloSource

__all__ = ["example_arguments", "kernel", "with_atoms"]

_MAINLOOPS: dict[str, type[Mainloop]] = {
    "tcgen05": Tcgen05Mainloop,
    "wgmma": WgmmaMainloop,
    "mma_double": DoubleBuffered,
    "mma_single": SingleBuffered,
}


class Parts(NamedTuple):
    source: type[Source]
    mainloop: type[Mainloop]
    rows: type[Rows]


def parts_of(spec: GemmSpec) -> Parts:
    if spec.wgrad_halo:
        return Parts(WgradHaloSource, WgradWgmma if spec.mainloop == "wgmma" else WgradMainloop, TapRows)
    if spec.patch:
        return Parts(PatchSource, _MAINLOOPS[spec.mainloop], StripRows if spec.in_strips else MatrixRows)
    if spec.halo is None:
        return Parts(LoaderSource, _MAINLOOPS[spec.mainloop], PhaseRows if spec.phased else MatrixRows)
    mainloop = BundleMainloop if spec.halo.bundle else HaloWgmma if spec.mainloop == "wgmma" else HaloWarpMma
    return Parts(HaloSource, mainloop, StripRows)


@cute.kernel
def kernel(spec: cutlass.Constexpr, arguments: Any) -> None:
    keep_parameters(arguments)
    warp = cute.arch.warp_idx()
    _set_up(spec, arguments, warp)
    # Everything above may overlap the previous kernel. Everything below may read what that kernel wrote.
    cute.arch.griddepcontrol_wait()
    _take_role(spec, arguments, warp)


def _take_role(spec: GemmSpec, arguments: GemmArguments, warp: Int32) -> None:
    """Runs the warp's role. Each computes its own addresses, since ptxas may spill a value across setmaxnreg."""

    def produce() -> None:
        if spec.register_split:
            cute.arch.setmaxregister_decrease(spec.register_split[0])
        _produce(parts_of(spec).source(spec, arguments, Shared.of(spec)), warp)

    def consume() -> None:
        if spec.register_split:
            cute.arch.setmaxregister_increase(spec.register_split[1])
        _consume(parts_of(spec).source(spec, arguments, Shared.of(spec)), warp)

    # The order of the branches matters to ptxas: swapping either pair makes K loops up to 9 instructions longer.
    if spec.halo or spec.patch:  # it may have a warpgroup after the consumers
        cutlass.if_generate(within(warp - WARPS, spec.loop.consumers * WARPS), consume, produce)
    else:
        cutlass.if_generate(warp < WARPS, produce, consume)


def _set_up(spec: GemmSpec, arguments: GemmArguments, warp: Int32) -> None:
    shared = Shared.of(spec)

    def first_warp() -> None:
        tensors: tuple[Any, ...] = (*arguments.results, *arguments.operands)
        for memory in (arguments.a, arguments.b, *(given.memory for given in tensors)):
            if isinstance(memory, cute.CopyAtom):
                cpasync.prefetch_descriptor(memory)
        with cute.arch.elect_one():
            shared.initialise_barriers()
            cute.arch.mbarrier_init_fence()

    parts_of(spec).mainloop.set_up(shared, warp)
    cutlass.if_generate(warp == 0, first_warp)
    if spec.cluster > 1:  # the peer will write to our stages and arrive on our barriers
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
    else:
        cute.arch.sync_threads()


@cute.jit
def _produce(source: Source, warp: Int32) -> None:
    if const_expr(source.spec.residual_stages):  # noqa: SIM102 - one test is made while tracing, the other on the GPU
        if within(warp - 1, source.spec.loop.consumers):
            _load_residuals(source, warp - 1)
    source.produce(warp)
    parts_of(source.spec).mainloop.issue(source, warp)


@cute.jit
def _load_residuals(source: Source, consumer: Index) -> None:
    spec, arguments, scheduler = source.spec, source.arguments, source.scheduler
    residuals, cursor = ResidualRing.of(spec, arguments, source.shared, consumer), Cursor.start()
    first, stride = scheduler.share(consumer)
    for index in cutlass.range(first, scheduler.end, stride, unroll=1):
        rows = parts_of(spec).rows.of(spec, arguments, source.tile(index), scheduler.first_row(consumer))
        cursor = residuals.fill(chunks_of(rows), cursor)


@cute.jit
def _consume(source: Source, warp: Int32) -> None:
    spec, arguments, scheduler, consumer = source.spec, source.arguments, source.scheduler, (warp >> 2) - 1
    first, stride = scheduler.share(consumer)
    mainloop = parts_of(spec).mainloop.start(source, consumer)
    epilogue = GemmEpilogue(spec, arguments, source.shared, consumer, leads=warp % WARPS == 0)
    cursor, progress = Cursor.start(), Progress.start()
    for index in cutlass.range(first, scheduler.end, stride, unroll=1):
        tile = source.tile(index)
        chunks = chunks_of(parts_of(spec).rows.of(spec, arguments, tile, scheduler.first_row(consumer)))
        fetched = epilogue.prefetch(chunks[0])
        accumulators, cursor = mainloop.multiply(tile, cursor)
        progress = epilogue.run(accumulators, chunks, fetched, progress)
    epilogue.finish()
