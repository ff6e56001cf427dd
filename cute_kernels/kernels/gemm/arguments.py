"""The arguments that the GEMM is traced with: of the form that planning gives, with made-up values."""

from typing import Any

from cutlass.cute.nvgpu import cpasync

from ...layouts.arithmetic import Unsigned, Wide
from ...layouts.bias import BiasView
from ...layouts.fast_divmod import FastDivmod
from ...layouts.halo import HaloView, UpsampledView
from ...layouts.im2col import Axis, Im2colView, ImageBounds, Walk
from ...layouts.linear import LinearView
from ...layouts.phases import Phases
from ...layouts.tensor_map import Box
from ...layouts.tile_order import TileOrder
from ...specs.gemm import GemmSpec
from ...specs.gemm_arguments import (
    ROW_MODES,
    BundleFilters,
    Factor,
    GemmArguments,
    HaloArguments,
    OperandArguments,
    PatchArguments,
    PlanarPlacement,
    ResultArguments,
    ResultPlacement,
    UpsampledPart,
)
from ..statistics import example_partials
from ..types import ELEMENT_TYPES, example_pointer
from . import tma
from .shared import operand_type
from .sources.loaders import LOADERS
from .sources.patch import PatchSource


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
            Unsigned() if spec.planar and operand.access == "strided" else None,
        )
        for operand in spec.operands
    )
    planes = PlanarPlacement(FastDivmod.of(1), Wide(), Wide(), Wide(), Unsigned(), 1, 0)
    placement = planes if spec.planar else ResultPlacement(Wide(), Wide(), Wide(), 1)
    results = tuple(
        ResultArguments(None, None)
        if spec.stores_by_tma(result)
        else ResultArguments(example_pointer(result.dtype, 2 if spec.planar else 16), placement)
        for result in spec.results
    )
    return GemmArguments(
        a=a,
        b=example_pointer(spec.dtype, 2) if spec.halo and spec.halo.bundle else b,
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
        halo=_example_halo(spec),
        patch=PatchArguments(HaloView.of(spec.patch.tiles, ones[2:], ones[2:]), 1) if spec.patch else None,
    )


def _example_halo(spec: GemmSpec) -> HaloArguments | None:
    halo, ones = spec.halo, (1,) * spec.axes
    if halo is None:
        return spec.wgrad_halo and HaloArguments(HaloView.of(spec.wgrad_halo, ones, ()))  # type: ignore[return-value]
    upsampled = UpsampledPart(example_pointer(spec.dtype, 16), UpsampledView(0, 1, (Wide(),) * (spec.axes + 1)))
    return HaloArguments(
        view=HaloView.of(halo, ones, ones),
        run=1 if halo.slides else None,
        filters=BundleFilters(1, (Wide(),) * 6) if halo.bundle else None,
        appended=None,
        cat_at=1 if halo.joins else None,
        factors=(Factor(example_pointer("float32", 16), Wide()),) * halo.prologue_operands,
        bounds=(1, *ones, 1) if halo.prologue is not None else (),
        upsampled=upsampled if halo.upsampling else None,
    )


def with_atoms(spec: GemmSpec, arguments: GemmArguments) -> GemmArguments:
    """Puts a copy atom in the place of each tensor map."""
    load, store = cpasync.CopyBulkTensorTileG2SOp, cpasync.CopyBulkTensorTileS2GOp
    a, b, halo = arguments.a, arguments.b, arguments.halo
    rank = spec.axes + 2 if spec.a.loader in ("halo", "patch") else 3  # (C, W, H, D, N), or (channel, row, group)

    def with_chunk_atom(given: Any, op: Any, dtype: str) -> Any:
        if given.memory is not None:
            return given
        return given._replace(memory=tma.tiled_atom(op(), ELEMENT_TYPES[dtype], rank, spec.chunk_box))

    def halo_atom(box: Box) -> Any:
        """The instruction does not depend on its box's extents, so eight rows serve for any halo."""
        return tma.tiled_atom(load(), operand_type(spec), rank, box._replace(rows=8))

    if halo:
        a, b = halo_atom(spec.a_box), halo_atom(spec.b_stage.box) if spec.wgrad_halo else b
        halo = halo._replace(appended=halo_atom(spec.a_box) if spec.halo and spec.halo.joins else None)
    if spec.patch:
        a, b = PatchSource.atoms(spec)
    return arguments._replace(
        a=LOADERS[spec.a.loader].atom(spec, spec.a, spec.a_box) if a is None else a,
        b=LOADERS[spec.b.loader].atom(spec, spec.b, spec.b_stage.box) if b is None else b,
        results=tuple(
            with_chunk_atom(given, store, each.dtype) for given, each in zip(arguments.results, spec.results)
        ),
        operands=tuple(with_chunk_atom(given, load, spec.dtype) for given in arguments.operands),
        halo=halo,
    )
