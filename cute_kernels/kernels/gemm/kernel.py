"""The implicit GEMM: persistent and warp-specialised, assembled from the parts that its spec selects.

warp 0        loaders -> ring of stages --+--> warpgroup 1: mainloop -> epilogue -> store
                                          +--> warpgroup 2: mainloop -> epilogue -> store
warps 1, 2    residual chunks -> a ring for each consumer ----------------^
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import const_expr
from cutlass.cute.nvgpu import cpasync

from ...layouts.arithmetic import Wide
from ...layouts.bias import BiasView
from ...layouts.im2col import Axis, Im2colView, ImageBounds, Walk
from ...layouts.linear import LinearView
from ...layouts.phases import Phases
from ...layouts.tile_order import TileOrder
from ...specs.gemm import CONSUMERS, SLAB, GemmInput, GemmSpec
from ...specs.gemm_arguments import ROW_MODES, GemmArguments, OperandArguments, ResultStrides
from ..types import ELEMENT_TYPES, example_pointer, keep_parameters
from . import tma
from .loaders import LOADERS
from .roles import Roles
from .shared import Shared


@cute.kernel
def kernel(spec: cutlass.Constexpr, arguments: Any) -> None:
    keep_parameters(arguments)
    warp = cute.arch.warp_idx()
    _set_up(spec, arguments, warp)
    # Up to here we overlap the previous kernel. Beyond, we read what it wrote.
    cute.arch.griddepcontrol_wait()

    # Each side finds its own addresses, since ptxas may carry a value across setmaxnreg in local memory.
    if warp < 4:
        if const_expr(spec.register_split):
            cute.arch.setmaxregister_decrease(spec.register_split[0])
        if (warp == 0) | spec.gathers:
            Roles.of(spec, arguments, warp).load_operands()
        if const_expr(spec.residual_stages):  # noqa: SIM102 - one test is made while tracing, the other on the GPU
            if (warp >= 1) & (warp <= CONSUMERS):
                Roles.of(spec, arguments, warp).load_residuals(warp - 1)
    else:
        if const_expr(spec.register_split):
            cute.arch.setmaxregister_increase(spec.register_split[1])
        Roles.of(spec, arguments, warp).consume((warp >> 2) - 1)


def _set_up(spec: GemmSpec, arguments: GemmArguments, warp: cutlass.Int32) -> None:
    shared = Shared.of(spec)

    def first_warp() -> None:
        for memory in (arguments.a, arguments.b, *arguments.results, *(given.memory for given in arguments.operands)):
            if isinstance(memory, cute.CopyAtom):
                cpasync.prefetch_descriptor(memory)
        with cute.arch.elect_one():
            shared.initialise_barriers()
            cute.arch.mbarrier_init_fence()

    cutlass.if_generate(warp == 0, first_warp)
    if spec.cluster > 1:  # the peer will write to our stages and arrive on our barriers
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
            LinearView.of((), (), rank=ROW_MODES) if operand.access in ("pixel", "strided") else None,
            BiasView.of(1, 1) if operand.access in ("channel", "strided") else None,
        )
        for operand in spec.operands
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
        channels=1,
        results=tuple(None if spec.store_stages else example_pointer(spec.result_dtype, 16) for _ in spec.epilogue),
        result_strides=None if spec.store_stages else ResultStrides(Wide(), Wide(), Wide()),
        operands=operands,
    )


def with_atoms(spec: GemmSpec, arguments: GemmArguments) -> GemmArguments:
    def input_atom(memory: Any, side: GemmInput, extent: int) -> Any:
        rows, columns, _ = spec.box(side, extent)
        return (
            LOADERS[side.loader].atom(spec, side, rows // (1 + side.multicast), columns) if memory is None else memory
        )

    def chunk_atom(memory: Any, op: Any) -> Any:
        return tma.tiled_atom(op, ELEMENT_TYPES[spec.result_dtype], 3, SLAB, spec.chunk) if memory is None else memory

    load, store = cpasync.CopyBulkTensorTileG2SOp, cpasync.CopyBulkTensorTileS2GOp
    return arguments._replace(
        a=input_atom(arguments.a, spec.a, spec.tile_m),
        b=input_atom(arguments.b, spec.b, spec.tile_n),
        results=tuple(chunk_atom(memory, store()) for memory in arguments.results),
        operands=tuple(given._replace(memory=chunk_atom(given.memory, load())) for given in arguments.operands),
    )
