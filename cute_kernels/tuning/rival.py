"""Torch at its best on a task: what a plan must beat."""

import functools
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from ..problems import LinearProblem
from ..problems.tasks import Forward
from .timer import Contender
from .torch_equivalent import ProductTask, evaluate, product, torch_equivalent


def rival(task: ProductTask, inputs: Sequence[Tensor]) -> Contender:
    """Torch's bare product, and one compiled pointwise pass for what is fused. It takes inputs laid out as these.

    Call this outside `torch_settings`: parts of Inductor refuse to run while the newer precision switches are set.
    """
    eager = functools.partial(torch_equivalent, task)
    if not isinstance(task, Forward) or _is_one_library_call(task):
        return eager

    def pointwise(y: Tensor, *operands: Tensor) -> list[Tensor]:
        results = evaluate(task.epilogue, y.float(), [operand.float() for operand in operands], y.device)
        return [result.to(getattr(torch, output.dtype)) for result, output in zip(results, task.outputs)]

    def arguments(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [product(task.problem, tensors[0], tensors[1]), *tensors[2:]]

    from torch.fx.experimental.proxy_tensor import make_fx  # brings sympy, which a converted model does without

    examples = arguments(inputs)
    graph = make_fx(pointwise, tracing_mode="fake")(*examples)
    try:
        # Straight to Inductor. Dynamo would count each layer against one function's limit, and then run eagerly.
        compiled = torch._inductor.compile(graph, [*examples], {"triton.cudagraphs": False})
        compiled(*examples)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Inductor needs Triton and a C compiler, which a machine that only serves may lack
        message = f"Inductor cannot compile here, so torch is timed eagerly, which overstates its time: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return eager
    return lambda tensors: compiled(*arguments(tensors))


def _is_one_library_call(task: Forward) -> bool:
    """cuBLAS adds a bias itself. For a convolution, torch takes a pass to do so."""
    problem = task.problem
    if problem.activation or problem.epilogue or problem.residual is not False or task.keep_preactivation:
        return False
    return isinstance(problem, LinearProblem) or not problem.bias
