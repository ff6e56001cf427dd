"""Keeps a model from slowing down by default: an untuned layer that should lose clearly stays on torch."""

from collections.abc import Sequence, Set
from math import prod

import torch
from torch import Tensor

from .. import planning
from ..errors import UnsupportedProblem
from ..ops.observers import is_observed
from ..ops.support import gpu_for
from ..planning.libraries import Role
from ..problems import ConvProblem, Problem
from ..problems.tasks import Forward, InputGradient, ProductTask, WeightGradient
from ..registry import Registry
from .layers import TorchCall

Passes = tuple[type[ProductTask], ...]

# A layer stays on torch only if its loss exceeds both of these. A smaller one is within the cost model's error.
TOLERATED_SHARE = 0.1
TOLERATED_SECONDS = 10e-6


def estimated_loss(tasks: Sequence[ProductTask], device: torch.device, strided: Set[Role] = frozenset()) -> str | None:
    """Why these passes of one layer should stay on torch, or None. They all move or stay together.

    Always None in a recording or on the meta device: a recording must hold all that any GPU might run at any size.
    """
    if device.type == "meta" or is_observed():
        return None
    gpu = gpu_for(device)
    try:
        comparisons = [each for task in tasks if (each := planning.compare_with_torch(task, gpu, strided))]
    except UnsupportedProblem:
        return None  # the pass itself raises this, if it ever runs
    ours, theirs = sum(each.our_seconds for each in comparisons), sum(each.torch_seconds for each in comparisons)
    if ours - theirs <= max(TOLERATED_SHARE * theirs, TOLERATED_SECONDS * len(tasks)):
        return None
    if Registry.default().tuned(tasks[0], gpu):  # a measurement has decided
        return None
    passes = " with its gradients" if len(tasks) > 1 else ""
    layout = "; channels-last tensors would need no copies" if strided and len(tasks[0].problem.weight) > 3 else ""
    return f"estimated, not measured, at {1e6 * ours:.0f} us{passes} against torch's {1e6 * theirs:.0f} us{layout}"


def passes_of(call: TorchCall) -> Passes:
    """The passes that an eager call commits to, since a layer's gradients run where its forward pass ran."""
    if not torch.is_grad_enabled():
        return (Forward,)
    return Forward, *(InputGradient,) * call.input.requires_grad, *(WeightGradient,) * call.weight.requires_grad


def eager_loss(call: TorchCall, problem: Problem, passes: Passes, device: torch.device) -> str | None:
    """`estimated_loss` for one of torch's own calls, in the layouts that its tensors have."""
    found: dict[Role, bool] = {"weight": is_strided(call.weight, 1)}
    if isinstance(problem, ConvProblem):
        found["input"] = is_strided(call.input, -1 - problem.rank)  # it may have no batch
        found["product"] = not problem.channels_last and 1 not in (problem.product[1], prod(problem.product[2:]))
    else:
        found["input"] = call.input.ndim == 2 and is_strided(call.input, 1)  # with more axes, torch copies it too
    tasks = [kind(problem if kind is Forward else problem.bare()) for kind in passes]
    return estimated_loss(tasks, device, {role for role, strided in found.items() if strided})


def is_strided(tensor: Tensor, channel_axis: int) -> bool:
    """Whether its channels are not innermost. A symbolic stride spans other axes, and is not asked for its value."""
    extent, stride = tensor.shape[channel_axis], tensor.stride(channel_axis)
    return not any(isinstance(each, int) and each == 1 for each in (extent, stride))
