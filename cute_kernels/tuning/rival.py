"""Torch at its best on a task: what a plan must beat."""

import functools
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..problems import LinearProblem
from ..problems.tasks import Forward, ProductTask
from ..torch_private import compile_by_inductor
from .timer import Contender
from .torch_equivalent import fed_input, finish, in_types, product, torch_equivalent


def rival(task: ProductTask, inputs: Sequence[Tensor]) -> Contender:
    """Torch's plain product, with Inductor compiling the work fused before and after it, for inputs laid out as these.

    Call this outside `torch_settings`: parts of Inductor refuse to run while the newer precision switches are set.
    """
    eager = functools.partial(torch_equivalent, task)
    if not isinstance(task, Forward) or _is_one_library_call(task):
        return eager

    def pointwise(y: Tensor, *operands: Tensor) -> list[Tensor]:
        floats = [operand.float() for operand in operands]
        return in_types(task, finish(task.problem, task.results, y.float(), floats, y.device))

    def sources(tensors: Sequence[Tensor]) -> list[Tensor]:
        parts, _, _, factors = task.split_inputs(tensors)
        return [*parts, *factors]

    def fed(*tensors: Tensor) -> list[Tensor]:
        return [fed_input(task.problem, *tensors)]

    def arguments(tensors: Sequence[Tensor]) -> list[Tensor]:
        _, weight, operands, _ = task.split_inputs(tensors)
        return [product(task.problem, feed(*sources(tensors))[0], weight), *operands]

    try:
        feed = _compiled(fed, sources(inputs)) if task.problem.is_fed else fed
        compiled = _compiled(pointwise, arguments(inputs))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Inductor needs Triton and a C compiler, which a machine that only serves may lack
        message = f"Inductor cannot compile here, so torch is timed eagerly, which overstates its time: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return eager
    return lambda tensors: compiled(*arguments(tensors))


def _compiled(function: Callable[..., list[Tensor]], examples: list[Tensor]) -> Callable[..., list[Tensor]]:
    from torch.fx.experimental.proxy_tensor import make_fx  # brings sympy, which a converted model does without

    graph = make_fx(function, tracing_mode="fake")(*examples)
    # Straight to Inductor. Dynamo would count each layer against one function's limit, and then run eagerly.
    compiled = compile_by_inductor(graph, [*examples])
    compiled(*examples)
    return compiled


def _is_one_library_call(task: Forward) -> bool:
    """Whether torch runs the task as one kernel. cuBLAS adds a bias itself, but a convolution's takes another pass."""
    problem = task.problem
    if problem.activation or problem.epilogue or problem.residual is not False or task.keep_preactivation:
        return False
    return isinstance(problem, LinearProblem) or not (problem.bias or problem.is_fed)
