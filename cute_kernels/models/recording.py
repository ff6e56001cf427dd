"""`record`: collects the problems that a model runs, as a workload for `cute-kernels precompile`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..architectures import ARCHITECTURES, DEFAULT_ARCHITECTURE, Gpu
from ..errors import UnsupportedProblem
from ..ops.observers import observing
from ..ops.support import META, gpu_for, meta_stands_for, refusal
from ..problems import Problem
from ..torch_private import never_a_graph
from ..workloads import Layer, Workload
from .layers import FUNCTION_NAMES, TorchCall, are_plain
from .meta_device import check_autocast, meta_as_cuda
from .strides import as_on_cuda

_recordings: list[list[Gpu]] = []  # for each open block, the GPUs that it records for
_only_for: ContextVar[Gpu | None] = ContextVar("only_for", default=None)  # set while a graph fused for one GPU runs


@contextmanager
def record(*, autocast: torch.dtype | None = None, arch: str | None = None) -> Iterator[Workload]:
    """Gives a workload of every problem that runs inside the block. Meta or CPU tensors will do, with no GPU.

    Calls of this library, converted models and models compiled with its backend are recorded as they run, epilogues
    included. Torch's own convolution and linear calls are recorded as `convert` would run them.

    With `autocast`, the block runs as it would under `torch.autocast("cuda", autocast)`. What a compiled model fuses
    depends on the GPU, so on the meta device it is recorded for every architecture, or only for `arch`.
    """
    check_autocast(autocast)
    gpus = map(Gpu.named, [DEFAULT_ARCHITECTURE, *ARCHITECTURES] if arch is None else [arch])
    with recording_for(*dict.fromkeys(gpus), autocast=autocast) as workload:
        yield workload


@contextmanager
def recording_for(first: Gpu, *others: Gpu, autocast: torch.dtype | None = None) -> Iterator[Workload]:
    """The engine of `record`. The workload's layers are the first GPU's, and its variants the others'."""
    workload = Workload(source=f"cute_kernels.record, torch {torch.__version__}")
    lists = {first: workload.layers} | {gpu: workload.variants.setdefault(gpu.arch.name, []) for gpu in others}
    places: dict[tuple[Gpu, Problem], int] = {}

    def add(problem: Problem) -> None:
        for gpu, layers in lists.items():
            if _only_for.get() in (None, gpu):
                place = places.setdefault((gpu, problem), len(layers))
                if place == len(layers):
                    layers.append(Layer(problem))
                else:
                    layers[place] = Layer(problem, layers[place].count + 1)

    with ExitStack() as stack:
        _recordings.append(list(lists))
        stack.callback(_recordings.pop)
        for context in (meta_as_cuda(), meta_stands_for(first), observing(add), TorchCalls(add)):
            stack.enter_context(context)
        if autocast is not None:
            stack.enter_context(torch.autocast("cuda", autocast))
        yield workload
    workload.variants = {name: layers for name, layers in workload.variants.items() if layers != workload.layers}


def for_each_recorded_gpu(run: Callable[[Gpu], Any]) -> Any:
    """Calls `run` once for each GPU that is being recorded for, and counts the call's problems for that GPU alone."""
    results = []
    for gpu in dict.fromkeys([gpu_for(META), *(gpu for gpus in _recordings for gpu in gpus)]):
        token = _only_for.set(gpu)
        try:
            with meta_stands_for(gpu):
                results.append(run(gpu))
        finally:
            _only_for.reset(token)
    return results[0]


class TorchCalls(TorchFunctionMode):
    """Records torch's own convolution and linear calls, and leaves them to torch."""

    def __init__(self, add: Callable[[Problem], None]) -> None:
        self._add, self._record = add, torch.compiler.disable(self._record_call)

    # Where a compiled model runs a frame eagerly, Dynamo would compile this method as a frame of its own. It cannot
    # tell one attribute's getter from another's, so `x.dtype` would reuse the code compiled for `x.shape`.
    @never_a_graph
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return _traced(function, args, kwargs)
        result = function(*args, **kwargs)
        return self._record(function, args, kwargs, result) if function in FUNCTION_NAMES else result

    def _record_call(self, function: Any, args: Any, kwargs: Any, result: Tensor) -> Tensor:
        call = TorchCall.of(function, args, kwargs)
        if not are_plain(*call.tensors):
            return result
        try:
            problem = call.eager_problem()
        except UnsupportedProblem:
            return result
        if refusal(problem, META) is None:  # a model on the CPU stands for one on a GPU too
            self._add(problem)
        return result if result.is_cuda else as_on_cuda(result, problem)  # its layout decides the next layer's


def _traced(function: Any, args: Any, kwargs: Any) -> Any:
    """Torch cannot trace a constant that is made on the meta device, so it is made on the CPU and moved."""
    if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") in (META, "meta"):
        if not (args and isinstance(args[0], Tensor)):
            return function(*args, **{**kwargs, "device": "cpu"}).to(META)
    elif function is Tensor.new_tensor and args[0].is_meta and not isinstance(args[-1], Tensor):
        return torch.tensor(*args[1:], **{"dtype": args[0].dtype, **kwargs, "device": "cpu"}).to(META)
    return function(*args, **kwargs)
