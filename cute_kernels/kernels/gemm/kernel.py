"""The implicit GEMM: persistent and warp-specialised, assembled from the parts that its spec selects."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass.cute.nvgpu import cpasync

from ...layouts.arithmetic import Wide
from ...layouts.bias import BiasView
from ...layouts.im2col import Axis, Im2colView, ImageBounds, Walk
from ...layouts.linear import LinearView
from ...layouts.phases import Phases
from ...layouts.tensor_map import Box
from ...layouts.tile_order import TileOrder
from ...specs.gemm import GemmInput, GemmSpec
from ...specs.gemm_arguments import (
    ROW_MODES,
    GemmArguments,
    OperandArguments,
    ResultArguments,
    ResultPlacement,
)
from ..statistics import example_partials
from ..types import ELEMENT_TYPES, example_pointer, keep_parameters
from . import tma
from .fragments import DoubleBuffered, SingleBuffered
from .loaders import LOADERS
from .shared import Shared
from .tcgen05 import Tcgen05Mainloop
from .wgmma import WgmmaMainloop

MAINLOOPS: dict[str, Any] = {
    "tcgen05": Tcgen05Mainloop,
    "wgmma": WgmmaMainloop,
    "mma_double": DoubleBuffered,
    "mma_single": SingleBuffered,
}


@cute.kernel
def kernel(spec: cutlass.Constexpr, arguments: Any) -> None:
    keep_parameters(arguments)
    warp = cute.arch.warp_idx()
    MAINLOOPS[spec.mainloop].set_up(spec, Shared.of(spec), warp)
    set_up(Shared.of(spec), arguments, warp)
    # Up to here we overlap the previous kernel. Beyond, we read what it wrote.
    cute.arch.griddepcontrol_wait()
    MAINLOOPS[spec.mainloop].play(spec, arguments, warp)


def set_up(shared: Shared, arguments: GemmArguments, warp: cutlass.Int32) -> None:
    def first_warp() -> None:
        tensors: tuple[Any, ...] = (*arguments.results, *arguments.operands)
        for memory in (arguments.a, arguments.b, *(given.memory for given in tensors)):
            if isinstance(memory, cute.CopyAtom):
                cpasync.prefetch_descriptor(memory)
        with cute.arch.elect_one():
            shared.initialise_barriers()
            cute.arch.mbarrier_init_fence()

    cutlass.if_generate(warp == 0, first_warp)
    if shared.spec.cluster > 1:  # the peer will write to our stages and arrive on our barriers
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
    else:
        cute.arch.sync_threads()


def example_arguments(spec: GemmSpec) -> GemmArguments:
    """Tensor maps are left as None, for `with_atoms`."""
    axes = (Axis(1, 1, 1, 1, 1, 0),) * spec.axes
    ones = (1,) * (spec.axes + 2)
    a, b = (example_pointer(spec.dtype, 16) if side.loader == "gather" else None for side in (spec.a, spec.b))
    operands = tuple(
        OperandArguments(
            None if operand.access == "tile" else example_pointer(operand.dtype, 2),
            LinearView.of((), (), ROW_MODES) if operand.access in ("pixel", "strided") else None,
            BiasView.of(1, 1) if operand.access in ("channel", "strided") else None,
        )
        for operand in spec.operands
    )
    results = tuple(
        ResultArguments(None, None)
        if spec.stores_by_tma(result)
        else ResultArguments(example_pointer(result.dtype, 16), ResultPlacement(Wide(), Wide(), Wide(), 1))
        for result in spec.results
    )
    return GemmArguments(
        a=a,
        b=b,
        im2col=Im2colView.of([Walk.forward(axis) for axis in axes], 1, 1) if axes else None,
        phases=Phases.of(axes) if spec.phased else None,
        gathered=ImageBounds.of(ones, ones) if spec.gathers else None,
        order=TileOrder.of(1, 1, 1),
        steps=1,
        split_steps=1,
        rows=1,
        first_gate=1 if spec.gated else None,
        results=results,
        operands=operands,
        scalars=(0.0,) * spec.scalars,
        channels=1 if spec.reduces else None,
        statistics=example_partials() if spec.statistics else None,
    )


def with_atoms(spec: GemmSpec, arguments: GemmArguments) -> GemmArguments:
    def input_atom(memory: Any, side: GemmInput, box: Box) -> Any:
        return LOADERS[side.loader].atom(spec, side, box) if memory is None else memory

    return with_chunk_atoms(spec, arguments, rank=3)._replace(
        a=input_atom(arguments.a, spec.a, spec.a_stage.box), b=input_atom(arguments.b, spec.b, spec.b_stage.box)
    )


def with_chunk_atoms(spec: GemmSpec, arguments: GemmArguments, rank: int) -> GemmArguments:
    def with_chunk_atom(given: Any, op: Any, dtype: str) -> Any:
        if given.memory is not None:
            return given
        return given._replace(memory=tma.tiled_atom(op(), ELEMENT_TYPES[dtype], rank, spec.chunk_box))

    load, store = cpasync.CopyBulkTensorTileG2SOp, cpasync.CopyBulkTensorTileS2GOp
    return arguments._replace(
        results=tuple(
            with_chunk_atom(given, store, each.dtype) for given, each in zip(arguments.results, spec.results)
        ),
        operands=tuple(with_chunk_atom(given, load, spec.dtype) for given in arguments.operands),
    )
