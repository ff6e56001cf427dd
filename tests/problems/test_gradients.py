"""Symbolic derivatives against torch's autograd, and `training_tasks` against what backward really runs."""

from itertools import product
from math import inf

import pytest
import torch
import torch.nn.functional as F

import cute_kernels as ck
from cute_kernels.epilogue import ACCUMULATOR, ACTIVATIONS, ARITY, apply, operand
from cute_kernels.epilogue.derivatives import adjoints
from cute_kernels.ops import launching
from cute_kernels.ops.observers import observing
from cute_kernels.problems.gradients import training_tasks
from cute_kernels.runtime import forget_plans
from tests.harness import evaluate

Y, X, GRADIENT = ACCUMULATOR, operand(0), operand(1)
VALUES = torch.tensor([-3, -1, -0.5, 0, 0.5, 1, 2, 3], dtype=torch.float64)  # with ties, zeros and domain edges


def assert_derivatives(expr, function, gradient=0.75):
    y, x = (values.clone().requires_grad_() for values in torch.cartesian_prod(VALUES, VALUES).T)
    seed = torch.full_like(y, gradient)
    expected = torch.autograd.grad(function(y, x), (y, x), seed, allow_unused=True, materialize_grads=True)
    derived = adjoints([(expr, GRADIENT)])
    for variable, wanted in zip((Y, X), expected):
        actual = evaluate(derived[variable], y, (x, seed)) if variable in derived else torch.zeros_like(y)
        torch.testing.assert_close(actual, wanted, rtol=1e-6, atol=1e-7, equal_nan=True)  # constants are float32


@pytest.mark.parametrize("op", [op for op, arity in ARITY.items() if arity and op not in ("lt", "le", "eq", "ne")])
def test_every_operation_has_torchs_derivative(op):
    expr = apply(op, apply("lt", Y, X), Y * X, X) if op == "where" else apply(op, *(Y, X)[: ARITY[op]])
    assert_derivatives(expr, lambda y, x: evaluate(expr, y, (x,)))


@pytest.mark.parametrize(
    ("expr", "function"),
    [
        (ACTIVATIONS["relu"](Y), F.relu),
        (ACTIVATIONS["gelu"](Y), F.gelu),
        (ACTIVATIONS["gelu_tanh"](Y), lambda y: F.gelu(y, approximate="tanh")),
        (ACTIVATIONS["silu"](Y), F.silu),
        (apply("min", apply("max", Y, -1), 2), lambda y: F.hardtanh(y, -1, 2)),
        (Y * apply("min", apply("max", Y + 3, 0), 6) / 6, F.hardswish),
        (Y * apply("lt", 0, Y), lambda y: y * (y > 0)),
        *((apply("pow", Y, power), lambda y, power=power: y**power) for power in (0, 1, 2, 3, -1, 0.5)),
        (apply("pow", 2, Y), lambda y: 2**y),
    ],
    ids=lambda value: getattr(value, "text", "torch"),
)
def test_kinks_and_constants_follow_torch(expr, function):
    assert_derivatives(expr, lambda y, x: function(y))


def test_relu_blocks_an_infinite_gradient():
    assert_derivatives(ACTIVATIONS["relu"](Y), lambda y, x: F.relu(y), gradient=inf)


@pytest.fixture
def tasks_run(monkeypatch):
    """The tasks that calls bind, with uninitialised results in place of launches."""
    tasks = set()

    def bind(task, inputs, results=()):
        assert [tuple(tensor.shape) for tensor in inputs] == [given.shape for given in task.inputs]
        tasks.add(task)
        return lambda *_: [torch.empty(out.shape, dtype=getattr(torch, out.dtype)) for out in task.outputs]

    monkeypatch.setattr(launching, "bind", bind)
    forget_plans()
    yield tasks
    forget_plans()


FULL, CHANNEL = (2, 8, 5), (8, 1)


@pytest.mark.parametrize(
    ("residual", "fusion", "operands"),
    [
        (FULL, {}, []),
        (CHANNEL, {"activation": "relu"}, []),
        (FULL, {"activation": "gelu"}, []),
        (None, {"epilogue": lambda y, a: y + torch.sin(a * y) ** 2 / a}, [(CHANNEL, torch.float32)]),
        (None, {"epilogue": lambda y, a, b: y * a + b}, [(CHANNEL, torch.bfloat16), (FULL, torch.float32)]),
        (None, {"epilogue": lambda y, a: (y + a, F.silu(y))}, [((2, 8, 1), torch.float16)]),
    ],
)
def test_training_tasks_are_exactly_what_steps_can_run(tasks_run, residual, fusion, operands):
    types = [(shape, torch.bfloat16) for shape in ((2, 4, 7), (8, 4, 3), (8,), residual) if shape] + operands
    problems = []
    for wanted in product((False, True), repeat=len(types)):
        tensors = [torch.empty(shape, dtype=dtype, requires_grad=want) for (shape, dtype), want in zip(types, wanted)]
        extra = {"residual": tensors[3]} if residual else {"operands": tensors[3:]}
        with observing(problems.append):
            results = ck.conv1d(*tensors[:3], **fusion, **extra)
        losses = [result.sum() for result in (results if isinstance(results, tuple) else (results,))]
        losses = [loss for loss in losses if loss.requires_grad]
        for loss in (*losses, sum(losses)) if any(wanted) else ():
            loss.backward(retain_graph=True)
    (problem,) = set(problems)
    assert tasks_run == set(training_tasks(problem))


@pytest.mark.parametrize(
    "fn",
    [
        lambda y, a: ((y > 0).float(), y.relu()),
        lambda y, a: (torch.where(y > a, 1.0, -1.0), (y > 0) * a),
        lambda y, a: (torch.zeros_like(y), y.sign()),
        lambda y, a: (y, a * 2),
    ],
)
@pytest.mark.parametrize("wanted", [(True, False), (False, True)])
def test_a_result_requires_a_gradient_when_torchs_does(fn, wanted):
    x, a = (torch.empty(8, 8, dtype=torch.bfloat16, device="meta", requires_grad=want) for want in wanted)
    for ours, theirs in zip(ck.linear(x, x, epilogue=fn, operands=(a,)), fn(F.linear(x, x), a), strict=True):
        assert ours.requires_grad == theirs.requires_grad
