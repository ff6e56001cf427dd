"""`record`: collects the problems that a model runs, as a workload for `cute-kernels precompile`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..errors import UnsupportedProblem
from ..ops.observers import observing
from ..ops.support import refusal
from ..problems import ConvProblem, Problem
from ..problems.tensor_type import dense_strides
from ..workloads import Layer, Workload
from .layers import FUNCTION_NAMES, TorchCall, are_plain


@contextmanager
def record() -> Iterator[Workload]:
    """Gives a workload that gains every problem run inside the block. Meta tensors will do, so no GPU is needed.

    Calls of this library, converted models and models compiled with its backend are recorded as they run, epilogues
    included. Torch's own convolution and linear calls are recorded as `convert` would run them.
    """
    workload = Workload(source=f"cute_kernels.record, torch {torch.__version__}")
    places: dict[Problem, int] = {}

    def add(problem: Problem) -> None:
        place = places.setdefault(problem, len(workload.layers))
        if place == len(workload.layers):
            workload.layers.append(Layer(problem))
        else:
            workload.layers[place] = Layer(problem, workload.layers[place].count + 1)

    with observing(add), _StockCalls(add):
        yield workload


class _StockCalls(TorchFunctionMode):
    """Notes torch's own calls, and leaves them to torch."""

    def __init__(self, add: Callable[[Problem], None]) -> None:
        self._add = add

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if torch.compiler.is_compiling() or function not in FUNCTION_NAMES:
            return result
        call = TorchCall.of(function, args, kwargs or {})
        if not are_plain(*call.tensors):
            return result
        if isinstance(call.weight, nn.Parameter):  # which `convert` would store channels-last
            strides = dense_strides(call.weight.shape, channels_last=True)
            call = replace(call, weight=call.weight.new_empty_strided(call.weight.shape, strides))
        try:
            problem = call.eager_problem()
        except UnsupportedProblem:
            return result
        if refusal(problem, torch.device("meta")) is not None:  # a model on the CPU stands for one on a GPU too
            return result
        self._add(problem)
        if result.is_meta and isinstance(problem, ConvProblem) and problem.rank == 1 and problem.channels_last:
            # In 1D the input's layout decides the next layer's, and torch would forget it here.
            return result.as_strided(result.shape, dense_strides(problem.output, True)[-result.ndim :])
        return result
