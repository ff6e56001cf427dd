"""Sends the convolution and linear calls inside a converted layer's `forward` to these kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..errors import UnsupportedProblem
from ..ops import dispatch, functions, observers
from ..ops.call import Call, ConvOptions
from ..ops.support import META, gpu_for, warn_if_unsupported
from ..problems import ConvProblem, Problem
from ..runtime.cache import plan_key, recall, remember
from ..tuning.on_demand import can_time
from .costs import cost_of
from .estimates import Passes, eager_loss, passes_of
from .layers import FUNCTION_NAMES, NOT_PLAIN, TorchCall, are_plain, objection, switches
from .meta_device import is_recording_on_cpu
from .report import Decision, Report, announce
from .strides import as_on_cuda


class Settings(NamedTuple):
    """One layer's name, and the arguments of `convert`."""

    name: str
    report: Report | None
    strict: bool
    tune: bool


class Redirection(TorchFunctionMode):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function not in FUNCTION_NAMES:
            return function(*args, **kwargs)
        name, report, strict, tune = self._settings
        call = TorchCall.of(function, args, kwargs)
        decision = _decision(call, strict, tune, with_cost=report is not None)
        announce(Decision(name, *decision[1:]), report, strict)
        if decision.problem is None or decision.reason:
            return function(*args, **kwargs)
        return _run(call, decision.problem)


def _decision(call: TorchCall, strict: bool, tune: bool, with_cost: bool) -> Decision:
    """Decides where a call runs. It is cached with the bound plans, which tuning clears, and like layers share it."""
    if not are_plain(*call.tensors):
        return Decision("", None, NOT_PLAIN)
    device = META if is_recording_on_cpu(call.input.device) else call.input.device
    tune = tune and can_time(device)
    target = gpu_for(device) if device == META else device  # each recording may be for another GPU
    passes = () if strict or observers.is_observed() else passes_of(call)  # those that an estimate may keep on torch
    settings: tuple[Any, ...] = switches(call.input), target, passes, tune, with_cost
    key = plan_key((call.name, repr(call.geometry), settings), call.tensors)
    decision = recall(key)
    if decision is None:
        warn_if_unsupported(device)
        decision = _decide(call, device, passes, tune, with_cost)
        remember(key, decision)
    return decision


def _decide(call: TorchCall, device: torch.device, passes: Passes, tune: bool, with_cost: bool) -> Decision:
    try:
        problem = call.eager_problem()
    except UnsupportedProblem as error:
        return Decision("", None, str(error))
    if reason := objection(problem, device, tune) or eager_loss(call, problem, passes, device):
        return Decision("", problem, reason)
    return Decision("", problem, cost=cost_of(problem, (call.input, call.weight), device) if with_cost else None)


def _run(call: TorchCall, problem: Problem) -> Tensor:
    if is_recording_on_cpu(call.input.device):
        return _run_on_torch(call, problem)
    if not isinstance(problem, ConvProblem):
        return functions.linear(*call.tensors)
    # The public functions would choose the result's layout by their own rule. Here it has to be torch's.
    padding = tuple(side for pair in problem.padding for side in pair)
    geometry = problem.stride, padding, problem.dilation, problem.output_padding, problem.groups, problem.transposed
    options = ConvOptions(*geometry, problem.channels_last)
    dtype = getattr(torch, problem.dtype)
    input, weight, *bias = (each if each.dtype == dtype else each.to(dtype) for each in call.tensors)  # under autocast
    batch = input if input.ndim == weight.ndim else input[None]
    (result,) = dispatch.run(Call(batch, weight, bias[0] if bias else None, None, (), None, None, False, options))
    return result if batch is input else result.squeeze(0)


def _run_on_torch(call: TorchCall, problem: Problem) -> Tensor:
    """For a recording on the CPU: torch's values, in the layout that the kernels would give."""
    observers.report(problem)
    operator = getattr(torch.ops.aten, call.name)  # the recording would count torch's function a second time
    return as_on_cuda(operator(*call.tensors, **call.geometry), problem)
