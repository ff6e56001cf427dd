"""A prologue and an input in two parts, from the op to the workload file."""

from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import cute_kernels as ck
from cute_kernels.epilogue import ACCUMULATOR, GATE, apply, operand
from cute_kernels.epilogue.text import encode_epilogue
from cute_kernels.errors import InvalidProblem
from cute_kernels.ops.call import Call, ConvOptions, Feed
from cute_kernels.ops.library import FED, FED_INTO
from cute_kernels.problems import ConvProblem
from cute_kernels.problems.tasks import Forward
from cute_kernels.problems.tensor_type import TensorType
from cute_kernels.stored import from_json, to_json
from cute_kernels.tuning.torch_equivalent import integer_reference, torch_equivalent
from cute_kernels.workloads import Layer
from cute_kernels.workloads.layers import layer_from_json, layer_to_json
from tests.harness import assert_exact, on_gpu, reference, task_inputs
from tests.kernels.checks import check_exact

NORM = apply("max", ACCUMULATOR * operand(0) + operand(1), 0.0)
FACTORS = (TensorType((2, 20), "float32"), TensorType((1, 20), "float32"))
PROBLEM = ConvProblem(
    (2, 20, 7, 6), (8, 20, 3, 3), stride=2, padding=1, bias=True, prologue=NORM, prologue_operands=FACTORS, cat_at=12
)


def op_arguments(inputs, **changes):
    first, weight, bias, rest, *factors = inputs
    options = ConvOptions((2, 2), (1, 1, 1, 1), (1, 1), (0, 0), 1, False, True)
    feed = Feed(rest, encode_epilogue((NORM,)), factors)._replace(**changes)
    return Call(first, weight, bias.view(-1), None, (), None, None, False, options, feed).op_arguments()


def test_the_op_computes_and_records_its_problem():
    with on_gpu(sm_count=2) as gpu:
        inputs = task_inputs(Forward(PROBLEM), gpu.device)
        (result,) = FED(*op_arguments(inputs))
        assert_exact(result, reference(PROBLEM, inputs)[0])
        with FlopCounterMode(display=False) as counter:
            FED_INTO([written := torch.empty_like(result)], *op_arguments(inputs))
        assert torch.equal(written, result) and counter.get_total_flops() == 2 * PROBLEM.macs
    with ck.record() as recording:
        (fake,) = FED(*op_arguments([each.to("meta") for each in inputs]))
    assert (fake.shape, fake.stride()) == (result.shape, result.stride())
    assert [layer.problem for layer in recording.layers] == [PROBLEM]


@pytest.mark.parametrize(
    "changes",
    [
        {"prologue": None, "prologue_operands": ()},
        {"weight": (20, 1, 3, 3), "groups": 20},
        {"cat_scales": (2, 1)},
        {"cat_scales": (1, (1, 2)), "prologue": None, "prologue_operands": ()},
    ],
    ids=["cat", "depthwise", "first part upsampled", "second part upsampled"],
)
def test_any_route_is_fed_by_a_pass(changes):
    with on_gpu(sm_count=2) as gpu:
        check_exact(gpu, Forward(replace(PROBLEM, **changes)))


@pytest.mark.parametrize("scales", [(), (2, 1)])
def test_torch_equivalents(scales):
    task = Forward(replace(PROBLEM, cat_scales=scales))
    inputs = task_inputs(task)
    (expected,) = reference(task, inputs)
    assert_exact(integer_reference(task, inputs)[0], expected)
    assert_exact(torch_equivalent(task, inputs)[0], expected)


@pytest.mark.parametrize("problem", [PROBLEM, replace(PROBLEM, cat_scales=(1, (2, 1)))])
def test_stored_forms(problem):
    assert from_json(to_json(problem)) == problem
    assert not {"prologue", "prologue_operands", "cat_at", "cat_scales"} & set(to_json(problem.bare()))
    written = layer_to_json(Layer(problem))
    written["prologue_operands"] = [{"shape": list(each["shape"])} for each in written["prologue_operands"]]
    assert layer_from_json(written).problem == problem


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cat_at": 20}, "cat_at must be below"),
        ({"cat_scales": (2, 1), "cat_at": 0}, "cat_scales needs cat_at"),
        *(({"cat_scales": scales}, "cat_scales must") for scales in (2, "21", (2,), (2, 2), (3, 1), (0, 2), (2.0, 1))),
        ({"prologue": GATE}, "prologue must be one expression"),
        ({"prologue": operand(2)}, "prologue must be one expression"),
        ({"prologue": None}, "need a prologue"),
        ({"prologue_operands": (FACTORS[0], TensorType((20,), "float32"))}, "must be float32"),
    ],
)
def test_bad_problems(changes, message):
    with pytest.raises(ValueError, match=message):
        replace(PROBLEM, **changes)


def test_parts_that_do_not_line_up():
    inputs = [each.to("meta") for each in task_inputs(Forward(PROBLEM))]
    with pytest.raises(InvalidProblem, match="does not add channels"):
        FED(*op_arguments(inputs, appended=torch.empty(2, 8, 7, 5, dtype=torch.bfloat16, device="meta")))


@pytest.mark.parametrize("position", range(6))
def test_no_tensor_of_a_fed_op_gets_a_partial_gradient(position):
    inputs = [each.to("meta") for each in task_inputs(Forward(PROBLEM))]
    variable = inputs[position].requires_grad_()
    (result,) = FED(*op_arguments(inputs))
    with pytest.raises(ck.UnsupportedProblem, match="no gradient"):
        torch.autograd.grad(result.sum() + variable.sum(), variable)
    with pytest.raises(ck.UnsupportedProblem, match="no gradient"):
        FED_INTO([torch.empty_like(result)], *op_arguments(inputs))


def test_an_empty_list_of_tensors_may_come_as_none():
    """AOTInductor passes it so."""
    inputs = [each.to("meta") for each in task_inputs(Forward(PROBLEM))]
    arguments = op_arguments(inputs, prologue=None, operands=())
    call = Call.of_fed_op([None if isinstance(each, list) else each for each in arguments])
    assert call.operands == call.feed.operands == ()
