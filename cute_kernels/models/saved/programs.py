"""`save` and `load`.

Both fuse the program as the file has it, before it moves to a GPU, so both see the same graph. `save` lists the fusions
that it chose, and `load` takes no others.
"""

import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from ...architectures import DEFAULT_ARCHITECTURE, Gpu
from ...errors import KernelNotFound, UnsupportedProblem
from ...ops.support import gpu_for, warn_of_torch
from ...problems import Problem
from ...registry import Registry, compiler, loaded
from ...registry.build import compile_announced
from ...registry.files import Unusable
from ...specs.kernel import Binary, KernelSpec
from ..compile.choose.saved import choose_as_saved, choose_to_save
from ..compile.choose.selection import Options
from ..compile.exported import fuse_program
from ..compile.graph.nodes import is_ours
from ..report import Decision, Report, announce
from . import archive
from .archive import Build
from .devices import CPU, devices_of, home_of, modules_of, move_graph, with_weights_on
from .needs import kernels_for, layers_of


def save(
    program: ExportedProgram, path: str | os.PathLike[str], arch: str | Iterable[str] = DEFAULT_ARCHITECTURE
) -> None:
    """Writes the program as an ordinary .pt2 file, with the kernels for one or several architectures inside.

    It needs the compiler, but no GPU. The kernels serve every size that the program's dynamic shapes allow, on every
    GPU of those architectures. The program must be unfused, and stays as it is.
    """
    path, gpus = Path(path).expanduser(), _gpus_named(arch)
    _check_can_be_saved(program)
    if any(str(node.target) == "wrap_with_autocast" for node in _nodes_of(program)):
        program = program.run_decompositions({})  # spells out the casts, since autocast names a kind of device
    if home_of(program).type == "cuda" and CPU not in devices_of(program):  # so that opening the file needs no GPU
        copy = archive.as_loaded(with_weights_on(program, CPU))
        move_graph(copy, CPU)
    else:
        copy = archive.as_loaded(program)
    archive.write(path, copy, {gpu.arch.name: _build(copy, gpu, Registry(jit=True)) for gpu in gpus})


def load(
    path: str | os.PathLike[str],
    device: str | int | torch.device = "cuda",
    *,
    strict: bool = False,
    report: Report | None = None,
) -> ExportedProgram:
    """Opens what `save` wrote, and returns the program fused for `device`, with its weights there.

    It needs no compiler and no registry. On a device that the file has no kernels for, it warns, and the program runs
    on torch. `strict` and `report` are as in `fuse`. Like `torch.export.load`, it is only for files that you trust.
    """
    path, device = Path(path).expanduser(), torch.empty(0, device=device).device  # with its index
    gpu: Gpu | None
    try:
        gpu, reason = gpu_for(device), ""
    except UnsupportedProblem as error:
        gpu, reason = None, str(error)
    program, builds = archive.read(path, gpu.arch.name if gpu else None)
    if gpu and gpu.arch.name not in builds:
        cure = _saving_again(path, [*builds, gpu.arch.name])
        reason, gpu = f"{path} has no kernels for {gpu.arch.name}. To add them: {cure}", None
    if gpu is None:
        announce(Decision("(all)", None, reason), report, strict)
        warn_of_torch(reason)
    else:
        problems, binaries = builds[gpu.arch.name] or _rebuild(path, program, gpu.arch.name, list(builds))
        program, _ = _fused(program, partial(choose_as_saved, gpu, problems, device), report, strict)
        loaded.add(gpu.arch.name, binaries, (task for task, _ in layers_of(program)))
    program = with_weights_on(program, device)
    move_graph(program, device)
    if device.type != "meta" and any(weight.is_meta for weight in program.state_dict.values()):
        cure = "give its module some with load_state_dict(weights, assign=True)"
        warnings.warn(f"{path} was exported on the meta device, so it has no weights; {cure}", stacklevel=2)
    return program


def _gpus_named(arch: str | Iterable[str]) -> list[Gpu]:
    """One for each architecture: names such as sm_100a and sm_103a share their kernels."""
    names = str(arch).split(",") if isinstance(arch, str | int) else arch
    gpus = [Gpu.named(name) for name in names]
    if not gpus:
        raise ValueError(f"arch must name at least one architecture, such as {DEFAULT_ARCHITECTURE!r}")
    return list({gpu.arch.name: gpu for gpu in reversed(gpus)}.values())[::-1]


def _check_can_be_saved(program: ExportedProgram) -> None:
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"save takes what torch.export.export returns, not {type(program).__name__}")
    if any(map(is_ours, _nodes_of(program))):
        raise ValueError(
            "the program already calls these kernels, so it could not run on other hardware. Give save the unfused "
            "program, and not one from fuse or load. A model that calls our functions itself is served from a registry"
        )
    if unknown := [name for name, each in program.constants.items() if getattr(each, "is_meta", False)]:
        raise ValueError(
            f"{unknown[0]} is on the meta device, and is no weight that could be given later; export on the CPU"
        )


def _nodes_of(program: ExportedProgram) -> list[torch.fx.Node]:
    return [node for part in modules_of(program) for node in part.graph.nodes]


def _fused(
    program: ExportedProgram, choose: Callable[..., Any], report: Report | None = None, strict: bool = False
) -> tuple[ExportedProgram, list[Decision]]:
    """Fuses the program without host scalars, since every tensor of a program on the CPU will move to the GPU."""
    return fuse_program(program, Options(report, strict, scalars=False, choose=choose))


def _build(program: ExportedProgram, gpu: Gpu, registry: Registry) -> Build:
    problems: list[Problem] = []
    fused, decisions = _fused(program, partial(choose_to_save, gpu, problems))
    if decisions and not problems:
        warn_of_torch(f"the first because {decisions[0].reason}")
    return Build(frozenset(problems), _binaries(kernels_for(fused, gpu), gpu.arch.name, registry))


def _binaries(specs: list[KernelSpec], arch: str, registry: Registry) -> dict[KernelSpec, Binary]:
    """Takes what the registry has, and compiles the rest."""
    found: dict[KernelSpec, Any] = {}
    for spec in specs:
        with suppress(Unusable):
            found[spec] = registry.entries.load(spec, arch)
    if missing := [spec for spec in specs if spec not in found]:
        if not registry.can_compile():
            obstacle = compiler.MISSING if registry.jit else "compilation is off"
            raise KernelNotFound(f"kernels for {arch} must be built, but {obstacle}")
        found |= compile_announced(registry, missing, arch)
    for spec, outcome in found.items():
        if not isinstance(outcome, Binary):
            raise RuntimeError(f"cannot compile {spec.name} for {arch}: {outcome}")
    return {spec: found[spec] for spec in specs}


def _rebuild(path: Path, program: ExportedProgram, arch: str, saved_for: list[str]) -> Build:
    cause = f"the kernels in {path} are stale, since another version of cute-kernels built them"
    try:
        build = _build(program, Gpu.named(arch), Registry.default())
    except KernelNotFound as error:
        cure = f"Install that version, or run this where the compiler is installed:\n  {_saving_again(path, saved_for)}"
        raise KernelNotFound(f"{cause}. New {error}.\n{cure}") from None
    warnings.warn(f"{cause}, and were rebuilt. To store the new ones: {_saving_again(path, saved_for)}", stacklevel=3)
    return build


def _saving_again(path: Path, archs: list[str]) -> str:
    return f"cute_kernels.save(torch.export.load({str(path)!r}), {str(path)!r}, arch={archs!r})"
