"""Prints the least time that each launch of a layer can take, and why, from its machine code. It needs no GPU.

python -m tools.bound --op conv --input 1,128,512,512 --weight 128,128,3,3 --padding 1 --prologue --statistics pixels
python -m tools.bound --op conv --input 128,96,56,56 --weight 96,1,7,7 --padding 3 --groups 96 --pass wgrad

docs/planning.md has the method. Nothing here is a measurement.
"""

from dataclasses import replace
from enum import StrEnum
from itertools import islice
from typing import Annotated

import typer

from cute_kernels import planning
from cute_kernels.cli.output import BadInput, Failure, console, counted, say, table
from cute_kernels.cli.selection import Selection, with_selection
from cute_kernels.epilogue import ACCUMULATOR, ACTIVATIONS, MEAN, VARIANCE, Result, apply, operand
from cute_kernels.errors import UnsupportedProblem
from cute_kernels.planning.plans import Choice, Launch
from cute_kernels.problems import ConvProblem, Problem
from cute_kernels.problems.tasks import Forward, InputGradient, Task, WeightGradient
from cute_kernels.problems.tensor_type import TensorType
from cute_kernels.registry.build import BuildError
from cute_kernels.sass.bound import PIPES, Bounds
from cute_kernels.sass.bound.pipes import WARP
from cute_kernels.workloads.descriptions import describe_task

from .command import run_command
from .sass.slowness import elements_of

_OPCODES_SHOWN = 14

Pass = StrEnum("Pass", "forward dgrad wgrad")
Over = StrEnum("Over", "batch pixels")


@with_selection
def bound(
    selection: Selection,
    which: Annotated[Pass, typer.Option("--pass", help="The gradients are those of the bare layer.")] = Pass.forward,
    statistics: Annotated[Over | None, typer.Option(help="Also give each channel's mean and variance.")] = None,
    group: Annotated[int, typer.Option(min=1, metavar="N", help="Channels that share their statistics.")] = 1,
    norm: Annotated[bool, typer.Option("--norm", help="End in a LayerNorm over the channels.")] = False,
    prologue: Annotated[bool, typer.Option("--prologue", help="Scale, shift and SiLU the input first.")] = False,
    route: Annotated[str | None, typer.Option(metavar="NAME", help="Consider only this route's choices.")] = None,
    candidates: Annotated[int, typer.Option(min=1, metavar="N", help="Show the N best choices.")] = 1,
) -> None:
    """Bound the time of each launch of a layer from below, by its machine code."""
    for layers in selection.workload_groups():
        bounds = Bounds(selection.registry, layers.gpu)
        for layer in layers.layers:
            try:
                bare, problem = layer.problem.bare(), fused(layer.problem, statistics or "", group, norm, prologue)
                gradients: dict[Pass, Task] = {Pass.dgrad: InputGradient(bare), Pass.wgrad: WeightGradient(bare)}
                task = gradients.get(which, Forward(problem))
                choices = (each for each in planning.choices(task, layers.gpu) if route in (None, each.route))
                for choice in list(islice(choices, candidates)) or _no_such_route(task, bounds):
                    _show_plan(task, choice, bounds)
            except (ValueError, UnsupportedProblem) as error:
                raise BadInput(str(error)) from error
            except BuildError as error:
                raise Failure(str(error)) from error


def fused(problem: Problem, over: str = "", group: int = 1, norm: bool = False, prologue: bool = False) -> Problem:
    """The problem with the fusions that the graph pass makes of norms."""
    channels = problem.output[problem.channel_axis]
    if prologue:
        if not isinstance(problem, ConvProblem):
            raise ValueError("--prologue needs a convolution")
        factor = TensorType(problem.input[:2], "float32")
        tree = ACTIVATIONS["silu"](ACCUMULATOR * operand(0) + operand(1))
        problem = replace(problem, prologue=tree, prologue_operands=(factor, factor))
    if not (over or norm):
        return problem
    results, operands = problem.fusion()
    value = results[0].expression
    if norm:
        scale, shift = operand(len(operands)), operand(len(operands) + 1)
        finish = (ACCUMULATOR - MEAN) * apply("rsqrt", VARIANCE + 1e-5) * scale + shift
        results = (Result(value, problem.dtype, "channels", finish),)
        shape = tuple(channels if axis == problem.channel_axis else 1 for axis in range(len(problem.output)))
        operands += (TensorType(shape, problem.dtype),) * 2
    if over:
        results += tuple(Result(value, problem.dtype, str(over), finish, group) for finish in (MEAN, VARIANCE))
    return replace(problem, bias=False, residual=False, activation=None, epilogue=results, operands=operands)


def _no_such_route(task: Task, bounds: Bounds) -> list[Choice]:
    routes = dict.fromkeys(each.route for each in planning.choices(task, bounds.gpu))
    raise ValueError(f"--route must be one of {', '.join(routes)} for {describe_task(task)}")


def _show_plan(task: Task, choice: Choice, bounds: Bounds) -> None:
    gpu, launches = bounds.gpu, planning.plan(task, bounds.gpu, choice).launches
    bounds.compile(launches)
    tensor_bytes = sum(each.nbytes for each in (*task.inputs, *task.outputs))
    predicted = planning.predicted_seconds(task, gpu, choice)
    say(f"{describe_task(task)} on {gpu.chip.name}, route {choice.route}")
    say(
        f"  at least {_time(sum(bounds.of(launch).seconds for launch in launches))}"
        + (f"; the cost model predicts {_time(predicted)}" if predicted else "")
        + f"; its tensors' {tensor_bytes / 1e6:.1f} MB take {_time(tensor_bytes / gpu.chip.memory_bytes_per_second)}"
    )
    for launch in launches:
        _show_launch(launch, bounds, max(1, elements_of(task)), tensor_bytes)
    say("")


def _show_launch(launch: Launch, bounds: Bounds, elements: int, tensor_bytes: int) -> None:
    found, listing, l2_bytes = bounds.of(launch), bounds.program(launch).listing, launch.traffic.l2_bytes
    limits = sorted(found.limits.items(), key=lambda item: -item[1])
    mma = found.limits.get("tensor")
    say(f"\n{launch.purpose}: {launch.spec.name}")
    say(
        f"  bound   {_time(found.seconds)} by {found.cause}"
        + (f", {found.seconds / mma:.2f} times its MMAs' {_time(mma)}" if mma else "")
    )
    say("  limits  " + ", ".join(f"{cause} {seconds * 1e6:.1f}" for cause, seconds in limits))
    say(
        f"  bytes   {l2_bytes / 1e6:.1f} MB through L2, {l2_bytes / tensor_bytes:.2f} times the tensors; "
        f"{launch.traffic.shared_bytes / 1e6:.1f} MB through shared memory"
    )
    say(
        f"  code    {listing.registers} registers, {listing.local_bytes} bytes spilled; "
        f"{counted(launch.grid, 'CTA')} of {launch.spec.threads} threads, {found.walked} walked"
        + (f"; {counted(found.undecided, 'branch', 'branches')} UNDECIDED" if found.undecided else "")
    )
    figures = ("all", *PIPES, "cycles a warp", "beside MMAs", "trips to L2")
    rows = table("  instructions an element", *figures, numeric=figures)
    for name, role in found.roles.items():
        counts = [WARP * role.instructions[pipe] / elements for pipe in PIPES]
        cells = (f"{count:.2f}" for count in (sum(counts), *counts))
        rows.add_row(f"  {name} warp", *cells, f"{role.cycles:.0f}", f"{role.beside_mmas:.0f}", str(role.trips))
    console().print(rows)
    for name, role in found.roles.items():
        commonest = sorted(role.opcodes.items(), key=lambda item: -item[1])[:_OPCODES_SHOWN]
        if shown := [f"{opcode} {WARP * n / elements:.2f}" for opcode, n in commonest if WARP * n >= elements / 20]:
            say(f"  {name} warp: {', '.join(shown)}")


def _time(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us"


if __name__ == "__main__":
    run_command(bound)
