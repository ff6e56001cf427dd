"""The options that say which problems a command is about, for which GPUs, and in which registry."""

import ctypes
import functools
import inspect
import stat
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import planning, workloads
from ..architectures import DEFAULT_ARCHITECTURE, NAMES, Gpu
from ..epilogue.results import has_gradient
from ..errors import UnsupportedProblem
from ..fields import dtype_named, parse
from ..problems import Problem
from ..problems.gradients import tasks_of_other_sizes, training_tasks
from ..problems.sizes import landmarks
from ..problems.tasks import Forward, Product, Task
from ..registry import Registry, Request, advice
from ..stored import from_json
from ..workloads.descriptions import describe_task
from ..workloads.layers import DEFAULT_DTYPE, OPS, Layer, layer_from_json
from .output import BadInput, complain

RegistryPath = Annotated[
    Path | None,
    typer.Option("--registry", metavar="DIR", help="Default: CUTE_KERNELS_REGISTRY, or else the user's cache folder."),
]
Jobs = Annotated[int | None, typer.Option(min=1, metavar="N", help="Compiler processes. Default: one for each core.")]


def _inline(*names: str, metavar: str | None = None, help: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel="One layer, without a file")


@dataclass(frozen=True)
class Group:
    """The layers of one workload, for one GPU and one default type."""

    name: str
    gpu: Gpu
    layers: list[Layer]


@dataclass
class Selection:
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="WORKLOAD", help=f"A JSON file, or one of {', '.join(workloads.built_in_names())}."),
    ] = None
    arch: Annotated[
        list[str] | None,
        typer.Option(
            metavar="A", help=f"{', '.join(NAMES)}. Repeatable. Default: the GPU's, or {DEFAULT_ARCHITECTURE}."
        ),
    ] = None
    dtype: Annotated[
        list[str] | None,
        typer.Option(
            metavar="T", help="bfloat16 (default), float16 or float32, for layers that name none. Repeatable."
        ),
    ] = None
    backward: Annotated[bool, typer.Option("--backward", help="Also all that a training step runs.")] = False
    registry_path: RegistryPath = None
    op: Annotated[str | None, _inline("--op", metavar="OP", help=f"{', '.join(OPS)}.")] = None
    input: Annotated[
        str | None, _inline(metavar="SHAPE", help="In torch's order, such as 128,64,56,56. 1:128 is a range.")
    ] = None
    weight: Annotated[str | None, _inline(metavar="SHAPE", help="In torch's order, such as 64,64,3,3.")] = None
    stride: Annotated[str | None, _inline(metavar="N,..", help="One value, or one for each axis.")] = None
    padding: Annotated[str | None, _inline(metavar="N,..", help="Likewise; also before:after, same or valid.")] = None
    dilation: Annotated[str | None, _inline(metavar="N,..", help="One value, or one for each axis.")] = None
    output_padding: Annotated[str | None, _inline(metavar="N,..", help="For conv_transpose.")] = None
    groups: Annotated[int | None, _inline(metavar="N", help="Default: 1.")] = None
    bias: Annotated[bool, _inline("--bias", help="Add a bias.")] = False
    residual: Annotated[bool, _inline("--residual", help="Add a tensor of the result's shape.")] = False
    activation: Annotated[str | None, _inline(metavar="NAME", help="relu, gelu, gelu_tanh or silu.")] = None
    memory_format: Annotated[str | None, _inline(metavar="NAME", help="channels_last (default) or contiguous.")] = None

    @functools.cached_property
    def registry(self) -> Registry:
        return open_registry(self.registry_path)

    @functools.cached_property
    def gpus(self) -> list[Gpu]:
        """The GPUs to plan for.

        The local GPU replaces its architecture's reference chip: plans depend on the SM count.
        """
        local = local_gpu()
        if not self.arch:
            return [local or Gpu.named(DEFAULT_ARCHITECTURE)]
        try:
            named = dict.fromkeys(Gpu.named(name) for given in self.arch for name in given.split(","))
        except ValueError as error:
            raise BadInput(f"--arch: {error}") from error
        return [local if local and local.arch == gpu.arch else gpu for gpu in named]

    def require_only(self, gpu: Gpu) -> None:
        """Refuses any `--arch` but this GPU's. Commands that run kernels call this."""
        if self.gpus != [gpu]:
            raise BadInput(f"--arch must be left out or be {gpu.arch.name}, which is this GPU's")

    def dtypes(self) -> list[str]:
        names = [name for given in self.dtype or [DEFAULT_DTYPE] for name in given.split(",")]
        return list(dict.fromkeys(map(dtype_named, names)))

    def workload_groups(self, required: bool = True) -> list[Group]:
        """Reads every file first, so that bad input stops a command before it does anything."""
        try:
            dtypes = self.dtypes()
            read = [(name, workloads.load(name, dtype)) for name in self.names or () for dtype in dtypes]
            if fields := self._inline_fields():
                read += [("command line", workloads.Workload([layer_from_json(fields, dtype)])) for dtype in dtypes]
        except ValueError as error:
            raise BadInput(str(error)) from error
        if required and not read:
            raise BadInput(
                f"name a workload file or one of {', '.join(workloads.built_in_names())}; "
                "or give one layer with --op, --input and --weight"
            )
        return [Group(name, gpu, _layers_for(gpu, workload)) for gpu in self.gpus for name, workload in read]

    def tasks(self, problem: Problem) -> list[Task]:
        """The tasks to cover for a problem: the plain forward pass, then with `--backward` those of a training step."""
        return list(dict.fromkeys([Forward(problem), *(training_tasks(problem) if self.backward else ())]))

    def requests(self, groups: list[Group], candidates: int = 1) -> list[Request]:
        """One request per task and size. A range of sizes is expanded to its landmarks."""
        return [
            Request(task, group.gpu.arch.name, group.gpu.sm_count, candidates)
            for group in groups
            for layer in group.layers
            for problem in landmarks(layer.problem, layer.smallest)
            for task in self.tasks(problem)
        ]

    def requests_to_serve(self, groups: list[Group], candidates: int = 1) -> list[Request]:
        """Like `requests`, but keeps ranges whole, and adds the small tasks that training needs only at other sizes."""
        requests = []
        for group in groups:
            where = group.gpu.arch.name, group.gpu.sm_count, candidates
            for layer in group.layers:
                tasks = self.tasks(layer.problem)
                tasks += tasks_of_other_sizes(layer.problem) if self.backward else []
                requests += [Request(task, *where, layer.smallest * isinstance(task, Product)) for task in tasks]
        return requests

    def precompile_command(self, group: Group) -> str:
        """The command line that builds this group's kernels."""
        if group.name in (self.names or ()):
            options = [advice.workload_argument(group.name), *(f"--dtype={dtype}" for dtype in self.dtype or ())]
        else:
            options = [*advice.problem_options(group.layers[0].problem, group.layers[0].smallest)]
        options += ["--backward"] * self.backward + ["--arch", group.gpu.arch.name]
        return advice.command_line(["precompile", *options], self.registry.path)

    def _inline_fields(self) -> dict[str, Any]:
        lists = ("input", "weight", "stride", "padding", "dilation", "output_padding")
        fields = {name: getattr(self, name) for name in (*lists, "op", "groups", "activation", "memory_format")}
        fields |= {"bias": self.bias or None, "residual": self.residual or None}
        given = {name: value for name, value in fields.items() if value is not None}
        if given and not given.keys() >= {"op", "input", "weight"}:
            raise ValueError("a layer on the command line needs all of --op, --input and --weight")
        return {name: _numbers(name, value) if name in lists else value for name, value in given.items()}


def _layers_for(gpu: Gpu, workload: workloads.Workload) -> list[Layer]:
    layers = workload.variants.get(gpu.arch.name, workload.layers)
    return [replace(layer, problem=_as_compiled_for(gpu, layer.problem)) for layer in layers]


def _as_compiled_for(gpu: Gpu, problem: Problem) -> Problem:
    """The problem as a compiled model would run it here: unfused, if a fusion recorded elsewhere does not fit."""
    if problem.is_fed or not has_gradient(problem.epilogue or ()):  # only the graph pass makes these
        try:
            planning.plan(Forward(problem), gpu)
        except UnsupportedProblem as error:
            what = describe_task(Forward(problem))
            complain(f"note: {what} is taken unfused on {gpu.arch.name}, since {error}; record the model for that GPU")
            return replace(problem.bare(), bias=problem.bias)
    return problem


def with_selection(command: Callable[..., None]) -> Callable[..., None]:
    """Expands a command's first parameter, a Selection, into one typer option per field."""
    shared = inspect.signature(Selection).parameters
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def spread(**options: Any) -> None:
        command(Selection(**{name: options.pop(name) for name in shared}), **options)

    spread.__signature__ = inspect.Signature([*shared.values(), *own])  # type: ignore[attr-defined]
    return spread


def open_registry(path: Path | None) -> Registry:
    try:
        registry = Registry(path)
        with suppress(FileNotFoundError):  # the first write makes it
            if not stat.S_ISDIR(registry.path.stat().st_mode):
                raise BadInput(f"the registry {registry.path} is a file, not a folder")
    except RuntimeError as error:
        raise BadInput(str(error)) from error
    except OSError as error:
        raise BadInput(f"{error.filename} cannot be a registry: {error.strerror}") from error
    return registry


def local_gpu() -> Gpu | None:
    try:
        ctypes.CDLL("libcuda.so.1")  # torch takes seconds to import, so first see whether there is a driver at all
    except OSError:
        return None
    import torch

    if not torch.cuda.is_available():
        return None
    properties = torch.cuda.get_device_properties()
    try:
        return Gpu.with_capability((properties.major, properties.minor), properties.multi_processor_count)
    except UnsupportedProblem as error:
        complain(f"note: {error}")
        return None


def parse_task(text: str) -> Task:
    try:
        task = from_json(parse(text))
        if not isinstance(task, Task):
            raise ValueError("this is not a task")
        _ = hash(task), [tensor.nbytes for tensor in (*task.inputs, *task.outputs)]
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise BadInput(f"--task takes the JSON that a KernelNotFound error gives: {error}") from error
    return task


def _numbers(field: str, text: str) -> Any:
    if field == "padding" and text.strip().isalpha():
        return text
    items = text.strip("[]() ").lower().replace("x", ",").split(",")
    try:
        return [[*map(int, item.split(":"))] if ":" in item else int(item) for item in items]
    except ValueError:
        raise ValueError(
            f"--{field.replace('_', '-')} must be whole numbers with commas between, not {text!r}"
        ) from None
