"""Each operation against float64 torch, in float32 so that the error shows before any rounding to 16 bits."""

from dataclasses import replace
from fractions import Fraction
from math import inf, nan

import mpmath
import pytest
import torch

from cute_kernels.epilogue import ACCUMULATOR, ACTIVATIONS, ARITY, SUM, Result, apply, operand
from cute_kernels.problems import ConvProblem
from cute_kernels.problems.tasks import Forward, Pointwise
from cute_kernels.problems.tensor_type import TensorType
from cute_kernels.runtime import bind
from tests.harness import assert_one_rounding, on_gpu, reference, task_inputs
from tests.kernels.checks import halo_choice

X, Y, Z = map(operand, range(3))
SPECIAL = (0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 3.0, -3.0, 2.5, -2.5, 1e-40, -1e-40, 3e38, -3e38, inf, -inf, nan)
RELATIVE_ERROR = 2**-15  # a sixteenth of float16's rounding
SMALLEST_NORMAL = 2.0**-126


def sweep():
    """Every finite bfloat16 and float16, and the special values."""
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    values = torch.cat([patterns.view(dtype).float() for dtype in (torch.bfloat16, torch.float16)])
    return torch.cat([values[values.isfinite()], torch.tensor(SPECIAL)])


def computed(expressions, *inputs):
    """What the kernel gives, and what torch does."""
    types = (TensorType(inputs[0].shape, "float32"),) * len(inputs)
    task = Pointwise(types[0].shape, tuple(expressions), types, ("float32",) * len(expressions), False)
    with on_gpu() as gpu:
        placed = [tensor.contiguous().to(gpu.device) for tensor in inputs]
        actual = [result.cpu() for result in bind(task, placed)(placed)]
    return actual, [result.float() for result in reference(task, inputs)]


def assert_close(actual, expected, floor=2.0**-147, error=RELATIVE_ERROR):
    torch.testing.assert_close(actual, expected, rtol=error, atol=floor, equal_nan=True)


@pytest.mark.parametrize("op", sorted({op for op in ARITY if ARITY[op] == 1} - {"sin", "cos", "normal_cdf"}))
def test_unary(op):
    (actual,), (expected,) = computed([apply(op, X)], sweep())
    assert_close(actual, expected, floor=SMALLEST_NORMAL if op == "sigmoid" else 2.0**-147)


def test_normal_cdf_keeps_its_relative_accuracy_in_the_tail():
    x = sweep()
    (actual,), (expected,) = computed([apply("normal_cdf", X)], x)
    assert_close(actual[x > -5.6], expected[x > -5.6])
    assert_close(actual, expected, SMALLEST_NORMAL, 2**-13)  # only bfloat16 holds the rest


def hardest_to_reduce():
    """For each exponent, the float32 values nearest to a multiple of pi / 2, from its continued fraction."""
    with mpmath.workprec(256):
        found, quarter_turns = [], Fraction(int(2**201 / mpmath.pi), 2**200)  # in one radian
    for exponent in range(-22, 105):
        rest, before, mantissa = quarter_turns * Fraction(2) ** exponent % 1, 0, 1
        while mantissa < 2**24:
            found.append(mantissa * 2.0**exponent)
            rest, before, mantissa = 1 / rest % 1, mantissa, 1 // rest * mantissa + before
    return torch.tensor(found)


@pytest.mark.parametrize("argument", [X, X * -0.5], ids=["an operand", "computed"])
def test_sine_and_cosine(argument):
    """Shuffled, so that large arguments share their branch with small ones, infinities and NaN."""
    seed = torch.Generator().manual_seed(0)
    near_zeros = (torch.arange(1, 2**23, 397, dtype=torch.float64) * (torch.pi / 2)).float()
    any_bits = torch.randint(-(2**31), 2**31, (2**14,), generator=seed).int().view(torch.float32)
    mixed = torch.cat([any_bits, hardest_to_reduce(), torch.tensor(SPECIAL * 20)])
    x = torch.cat([sweep(), near_zeros, mixed[torch.randperm(len(mixed), generator=seed)]])
    for actual, expected in zip(*computed([apply("sin", argument), apply("cos", argument)], x)):
        assert_close(actual, expected)


@pytest.mark.sampled(default=1, ci=3)
@pytest.mark.parametrize("place", ["epilogue", "prologue", "norm"])
def test_large_sines_in_a_convolution(place):
    """A power of two scales exactly, so torch sees the same arguments. Zeros and large ones share a warp."""
    wave, problem = apply("sin", ACCUMULATOR * 2.0**40), ConvProblem((1, 32, 8, 16), (32, 32, 3, 3), padding=1)
    changes = {
        "epilogue": {"epilogue": (wave,)},
        "prologue": {"prologue": apply("lt", wave, 0.0)},
        "norm": {"epilogue": (Result(ACCUMULATOR, "bfloat16", "channels", wave + SUM * 0.0),)},
    }
    task = Forward(replace(problem, **changes[place]))
    with on_gpu() as gpu:
        inputs = task_inputs(task, gpu.device)
        choice = halo_choice(task, gpu, "halo_fed" if place == "prologue" else "halo")
        assert_one_rounding(*bind(task, inputs, choice=choice)(inputs), *reference(task, inputs))


def test_sine_of_a_sine():
    x = sweep()[::31]
    (actual,), (expected,) = computed([apply("cos", apply("sin", X)) + apply("sin", X) * apply("sin", 0.5)], x)
    assert_close(actual, expected, floor=2.0**-20)


def test_binary_and_where():
    values = torch.cat([torch.tensor(SPECIAL), torch.randn(60, generator=torch.Generator().manual_seed(0)) * 8])
    x, y = torch.cartesian_prod(values, values).T
    expressions = [*(apply(op, X, Y) for op in ARITY if ARITY[op] == 2), apply("where", X, Y, Z)]
    for actual, expected in zip(*computed(expressions, x, y, y + 1)):
        assert_close(actual, expected)


def test_constant_exponents():
    exponents = (0, 1, 2, 3, 7, 16, 17, -1, -2, -3, -18, 0.5, -0.5, 1.5, -0.25, 301, inf, nan)
    x = torch.cat([sweep()[::7], torch.tensor(SPECIAL)])
    actual, _ = computed([apply("pow", X, exponent) for exponent in exponents], x)
    for result, exponent in zip(actual, exponents):
        assert_close(result, x.double().pow(exponent).float())


def test_activations():
    x = sweep()
    for actual, expected in zip(*computed([make(X) for make in ACTIVATIONS.values()], x)):
        assert_close(actual, expected, floor=2.0**-119, error=2**-13)
        assert_close(actual[x > -5.6], expected[x > -5.6])


def test_common_subtrees_are_evaluated_once():
    shared = apply("sigmoid", X)
    task = Pointwise(
        (8,), (shared * X, shared + shared * shared), (TensorType((8,), "float32"),), ("float32",) * 2, False
    )
    with on_gpu() as gpu:
        inputs = [torch.ones(8, device=gpu.device)]
        product, polynomial = bind(task, inputs)(inputs)
    assert_close(polynomial, product + product * product)
    if gpu.simulated:
        assert gpu.launches[0].count("ex2") == 8 * 4  # a run, in each warp
