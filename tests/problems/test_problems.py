import pytest
import torch

from cute_kernels import ConvProblem, LinearProblem, UnsupportedProblem
from cute_kernels.architectures import Gpu
from cute_kernels.epilogue import ACCUMULATOR, Expr, Result, constant, operand
from cute_kernels.problems.tasks import Forward
from cute_kernels.problems.tensor_type import TensorType
from cute_kernels.stored import from_json, to_json

SHAPES = {"input": (2, 8, 9, 11), "weight": (16, 8, 2, 3)}


def test_spellings_of_one_problem_are_equal():
    short = ConvProblem([2, 8, 9, 11], [16, 8, 2, 3], padding="Same", dtype=torch.float16, residual=(2, 16, 9, 11))
    long = ConvProblem(**SHAPES, stride=(1, 1), padding=((0, 1), 1), dilation=[1], dtype="FLOAT16", residual=True)
    assert short == long and hash(short) == hash(long)


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"input": (2, 7, 9, 11)}, "input"),
        ({"input": (2, 8, 1, 11)}, "input"),
        ({"weight": (16, 8, 3)}, "weight"),
        ({"groups": 3}, "weight"),
        ({"stride": 0}, "stride"),
        ({"stride": (1, 1, 1)}, "stride"),
        ({"dilation": 1.5}, "dilation"),
        ({"padding": -1}, "padding"),
        ({"padding": "same", "stride": 2}, "padding"),
        ({"output_padding": 1}, "output_padding"),
        ({"residual": (3, 1, 1)}, "residual"),
        ({"activation": "tanh"}, "activation"),
        ({"dtype": "int8"}, "dtype"),
        ({"epilogue": (operand(0),)}, "epilogue"),
        ({"epilogue": (ACCUMULATOR,), "activation": "relu"}, "epilogue"),
    ],
)
def test_an_error_starts_with_the_field_at_fault(changes, field):
    with pytest.raises(ValueError, match=f"^{field} "):
        ConvProblem(**{**SHAPES, **changes})


def test_the_bias_comes_before_the_users_operands():
    operands = (TensorType((5, 1), "float32"),)
    problem = LinearProblem((5, 8), (4, 8), bias=True, epilogue=(ACCUMULATOR * operand(0),), operands=operands)
    assert problem.fusion() == (
        (Result((ACCUMULATOR + operand(0)) * operand(1), "bfloat16"),),
        (TensorType((4,), "bfloat16"), *operands),
    )
    assert from_json(to_json(Forward(problem))) == Forward(problem)


def test_constants_are_compared_as_float32_bits():
    assert constant(0.1) == constant(0.1 + 1e-12) != constant(0.1 + 1e-8)
    assert constant(0.0) != constant(-0.0)
    assert constant(float("nan")) == constant(-float("nan"))
    assert constant(1e300) == constant(float("inf"))


def test_stored_text_cannot_name_an_operation_of_its_own():
    with pytest.raises(ValueError, match="not an epilogue operation"):
        Expr("exec", (ACCUMULATOR,))
    with pytest.raises(ValueError, match="not a stored"):
        from_json({"type": "os.system"})


def test_older_gpus_are_refused():
    with pytest.raises(UnsupportedProblem, match=r"compute capability 8\.0"):
        Gpu.with_capability((8, 0), 108)
