"""Statistics and norms in the epilogue, held to float64 torch on every route."""

from collections import Counter
from dataclasses import replace
from random import Random

import pytest
import torch

from cute_kernels import UnsupportedProblem, planning
from cute_kernels.architectures import Gpu
from cute_kernels.epilogue import ACCUMULATOR as Y
from cute_kernels.epilogue import MEAN, SUM, VARIANCE, Result, apply, operand, scalar
from cute_kernels.epilogue.text import encode_epilogue
from cute_kernels.layouts.slots import Slots
from cute_kernels.ops.call import Call, ConvOptions
from cute_kernels.ops.library import FORWARD
from cute_kernels.problems import ConvProblem, LinearProblem
from cute_kernels.problems.tasks import Forward
from cute_kernels.problems.tensor_type import TensorType
from cute_kernels.runtime import bind
from tests.harness import assert_exact, assert_one_rounding, on_gpu, random_normal, reference, task_inputs
from tests.kernels.checks import choice_with, halo_choice

SMALL = {"tile_m": 64, "tile_n": 32}
ROUTES = {
    "im2col": (ConvProblem((3, 16, 7, 5), (40, 16, 3, 3), padding=1), {"route": "im2col", **SMALL}),
    "halo": (ConvProblem((2, 32, 19, 18), (64, 32, 3, 3), padding=1), {"route": "halo", "tile_m": 256}),
    "whole tiles": (ConvProblem((2, 16, 17, 16), (160, 16, 1, 1)), {"route": "gemm", "tile_m": 128, "tile_n": 160}),
    "stem": (ConvProblem((2, 3, 12, 10), (32, 3, 4, 4), stride=2), {"route": "unfold2", **SMALL}),
    "one pixel": (ConvProblem((70, 16, 1, 1), (40, 16, 1, 1)), {"route": "gemm", **SMALL}),
    "split": (ConvProblem((3, 128, 5, 5), (20, 128, 1, 1)), {"route": "gemm", "splits": 2, "tile_k": 64}),
    "swapped": (LinearProblem((2, 3, 64), (72, 64)), {"route": "swapped"}),
    "phased": (ConvProblem((3, 16, 5, 4), (16, 24, 3, 2), stride=(2, 3), transposed=True), {"route": "im2col"}),
    "grouped": (ConvProblem((3, 32, 9, 9), (20, 16, 3, 3), groups=2), {"route": "im2col", "tile_n": 16}),
    "grouped split": (ConvProblem((2, 32, 5, 4), (20, 16, 3, 3), groups=2), {"route": "im2col", "splits": 3}),
    "depthwise": (ConvProblem((3, 44, 7, 19), (44, 1, 3, 3), padding=1, groups=44), None),
    "depthwise dgrad": (ConvProblem((2, 8, 5, 6), (8, 1, 3, 3), stride=2, groups=8, transposed=True), None),
    "multiplier": (ConvProblem((2, 8, 4, 9), (16, 1, 3, 3), padding=1, groups=8), None),
    "empty sum": (LinearProblem((3, 9, 0), (24, 0)), None),
}


def per_channel(problem, dtype="float32"):
    return TensorType(problem.bias_shape, dtype)


def with_norm(problem, over="pixels", group=1):
    """A residual sum, and the mean, the variance, and the scale and shift of the norm that reads it."""
    value, scale = Y + operand(1), operand(0) * apply("rsqrt", VARIANCE + 1e-5)
    finishes = (MEAN, VARIANCE, scale, operand(2) - MEAN * scale)
    statistics = (Result(value, problem.dtype, over, finish, group) for finish in finishes)
    operands = per_channel(problem, problem.dtype), TensorType(problem.output, problem.dtype), per_channel(problem)
    return Forward(replace(problem, epilogue=(value, *statistics), operands=operands))


def chosen(task, gpu, wanted):
    return wanted and (halo_choice if wanted.get("route") == "halo" else choice_with)(task, gpu, **wanted)


def check(gpu, task, wanted, scalars=()):
    inputs = task_inputs(task, gpu.device)
    results = bind(task, inputs, choice=chosen(task, gpu, wanted))(inputs, scalars)
    for actual, expected, result in zip(results, reference(task, inputs, scalars), task.results, strict=True):
        (assert_exact if result.finish in (None, SUM) else assert_one_rounding)(actual, expected)
    return results


@pytest.mark.sampled(default=2, ci=6)
@pytest.mark.parametrize("route", ROUTES)
def test_a_norm_s_statistics_on_every_route(route):
    problem, wanted = ROUTES[route]
    with on_gpu(sm_count=2) as gpu:
        for over, group in (("pixels", 1), ("pixels", 4), ("batch", 1), ("batch", problem.bias_shape[0])):
            check(gpu, with_norm(problem, over, group), wanted)
        assert "merge_statistics" in "".join(launch.symbol for launch in gpu.launches)


@pytest.mark.sampled(default=1, ci=2)
@pytest.mark.parametrize(
    ("arch", "wanted"),
    [
        ("sm_90a", {"tile_m": 128, "tile_n": 64, "pingpong": False, "multicast": "b"}),
        ("sm_90a", {"tile_m": 128, "tile_n": 96, "pingpong": True, "multicast": "a"}),
        ("sm_90a", {"tile_m": 256, "tile_n": 8}),
        ("sm_100a", {"tile_m": 256, "tile_n": 64}),
        ("sm_120a", {"tile_m": 64, "tile_n": 16}),
    ],
    ids=str,
)
def test_two_launches_that_repeat_bit_for_bit(arch, wanted):
    task, runs = with_norm(ConvProblem((3, 16, 10, 9), (136, 16, 1, 1)), group=68), []
    for seed in range(2):
        with on_gpu(arch, sm_count=2, seed=seed) as gpu:
            runs.append(check(gpu, task, {"route": "gemm", **wanted}))
            assert len(gpu.launches) == 2
    assert all(map(torch.equal, *runs))
    if gpu.simulated:
        assert not any(gpu.launches[0].bank_conflicts.values())


@pytest.mark.sampled(default=1, ci=2)
@pytest.mark.parametrize("route", ["im2col", "split", "phased", "depthwise"])
def test_a_backward_pass_s_sums(route):
    problem, wanted = ROUTES[route]
    gradient = apply("where", apply("le", operand(0), 0.0), 0.0, Y)
    sums = (Result(terms, "float32", "batch", SUM) for terms in (gradient, gradient * (operand(1) - operand(2))))
    operands = *[TensorType(problem.output, "bfloat16")] * 2, per_channel(problem)
    with on_gpu(sm_count=2) as gpu:
        check(gpu, Forward(replace(problem, epilogue=(gradient, *sums), operands=operands)), wanted)


@pytest.mark.sampled(default=1)
@pytest.mark.parametrize(
    ("route", "dtype"),
    [
        ("im2col", "bfloat16"),
        ("im2col", "float16"),
        ("im2col", "float32"),
        ("whole tiles", "float16"),
        ("depthwise", "float16"),
    ],
)
def test_the_variance_is_that_of_the_stored_values_when_the_mean_is_100_deviations(route, dtype):
    problem, wanted = ROUTES[route]
    task = with_norm(replace(problem, dtype=dtype))
    with on_gpu(sm_count=2) as gpu:
        inputs = task_inputs(task, gpu.device, random_normal)
        inputs[1] *= inputs[1][0].numel() ** -0.5
        inputs[3][:] = 100
        stored, mean, variance, *_ = bind(task, inputs, choice=chosen(task, gpu, wanted))(inputs)
    expected = torch.var_mean(stored.double(), (2, 3), correction=0)
    torch.testing.assert_close((variance.double(), mean.double()), expected, rtol=2e-5, atol=0)


@pytest.mark.sampled(default=1)
@pytest.mark.parametrize("route", ["im2col", "halo", "split", "depthwise"])
def test_a_nan_stays_in_its_sample(route):
    problem, wanted = ROUTES[route]
    task = with_norm(problem)
    with on_gpu(sm_count=2) as gpu:
        inputs = task_inputs(task, gpu.device)
        inputs[3][1, 5, 0, 0] = torch.nan
        _, mean, variance, *_ = bind(task, inputs, choice=chosen(task, gpu, wanted))(inputs)
    assert mean.isnan().nonzero().tolist() == variance.isnan().nonzero().tolist() == [[1, 5]]


@pytest.mark.sampled(default=1)
@pytest.mark.parametrize("route", ["im2col", "halo", "depthwise"])
def test_an_outlier_in_the_first_pixel_costs_no_accuracy(route):
    problem, wanted = ROUTES[route]
    task = with_norm(problem)
    with on_gpu(sm_count=2) as gpu:
        inputs = task_inputs(task, gpu.device, random_normal)
        inputs[3][:] = 100
        inputs[3][:, :, 0, 0] = 1e6
        stored, mean, variance, *_ = bind(task, inputs, choice=chosen(task, gpu, wanted))(inputs)
    expected = torch.var_mean(stored.double(), (2, 3), correction=0)
    torch.testing.assert_close((variance.double(), mean.double()), expected, rtol=2e-6, atol=0)


def pooled(problem, over="pixels"):
    """Statistics alone, each in another type."""
    value = apply("max", Y + operand(0), 0.0)
    finishes = {"float32": SUM, "bfloat16": MEAN, "float16": VARIANCE}
    epilogue = tuple(Result(value, problem.dtype, over, finish, 1, dtype) for dtype, finish in finishes.items())
    return replace(problem, epilogue=epilogue, operands=(per_channel(problem),))


@pytest.mark.sampled(default=2, ci=6)
@pytest.mark.parametrize("route", ROUTES)
def test_a_result_that_is_only_reduced_is_never_stored(route):
    problem, wanted = ROUTES[route]
    with on_gpu(sm_count=2) as gpu:
        for over in ("pixels", "batch"):
            results = check(gpu, Forward(pooled(problem, over)), wanted)
            assert [each.dtype for each in results] == [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("input", [(3, 8, 4, 5), (0, 8, 4, 5), (3, 0, 4, 5)])
def test_statistics_alone_go_through_the_ops_and_their_fakes(input):
    epilogue = (Result(Y, "bfloat16", "pixels", MEAN, finished_dtype="bfloat16"),)
    task = Forward(ConvProblem(input, (16, input[1], 1, 1), epilogue=epilogue))
    with on_gpu(sm_count=2) as gpu:
        inputs = task_inputs(task, gpu.device)
        options = ConvOptions((1, 1), (0,) * 4, (1, 1), (0, 0), 1, False, True)
        call = Call(*inputs, None, None, [], None, encode_epilogue(epilogue), False, options)
        (mean,) = FORWARD.conv(*call.op_arguments())
        torch.library.opcheck(FORWARD.conv, call.op_arguments(), test_utils="test_faketensor")
    assert (mean.shape, mean.dtype) == ((input[0], 16), torch.bfloat16)
    assert_one_rounding(mean, reference(task, inputs)[0])


@pytest.mark.parametrize("over", ["batch", "pixels"])
def test_an_empty_batch_has_a_sum_of_zero_and_no_mean(over):
    reduced = (Result(Y, "bfloat16", over, finish) for finish in (SUM, MEAN))
    task = Forward(ConvProblem((0, 8, 3, 3), (8, 8, 1, 1), epilogue=(Y, *reduced)))
    with on_gpu() as gpu:
        _, total, mean = check(gpu, task, None)
    assert total.shape == mean.shape == (int(over == "batch"), 8) and not total.any() and mean.isnan().all()


@pytest.mark.sampled(default=1, ci=3)
@pytest.mark.parametrize(
    ("channels", "options", "wanted"),
    [
        (96, {}, {"tile_m": 128, "tile_n": 96, "pingpong": True}),
        (192, {}, {"tile_m": 128, "tile_n": 192, "pingpong": False}),
        (20, {"transposed": True, "stride": 2}, {}),
    ],
)
@pytest.mark.parametrize("kind", ["rms", "layer"])
def test_a_norm_over_the_channels_takes_no_launch_of_its_own(kind, channels, options, wanted):
    problem = ConvProblem((2, 16, 7, 10), (16, channels, 2, 2) if options else (channels, 16, 2, 2), **options)
    centred, spread = (Y - MEAN, VARIANCE) if kind == "layer" else (Y, VARIANCE + MEAN * MEAN)
    normed = centred * apply("rsqrt", spread + scalar(0)) * operand(1)
    epilogue = Y + operand(0), Result(Y + operand(0), "bfloat16", "channels", normed * apply("sigmoid", normed))
    operands = TensorType(problem.output, "bfloat16"), per_channel(problem, "bfloat16")
    with on_gpu(sm_count=2) as gpu:
        check(gpu, Forward(replace(problem, bias=True, epilogue=epilogue, operands=operands)), wanted, [1e-6])
        assert channels % 8 or len(gpu.launches) == 1


@pytest.mark.sampled(default=2, ci=6)
@pytest.mark.parametrize(
    ("arch", "problem", "group"),
    [
        ("sm_90a", LinearProblem((70, 16), (576, 16)), 64),
        ("sm_90a", LinearProblem((2, 35, 16), (330, 16)), 10),
        ("sm_90a", LinearProblem((70, 16), (21, 16), dtype="float32"), 3),
        ("sm_90a", LinearProblem((70, 16), (40, 16), dtype="float16"), 2),
        ("sm_90a", LinearProblem((70, 16), (200, 16)), 100),
        ("sm_90a", ROUTES["grouped"][0], 5),
        ("sm_90a", ROUTES["phased"][0], 12),
        ("sm_90a", ConvProblem((1, 32, 18, 16), (288, 32, 3, 3), padding=1), 24),
        ("sm_100a", LinearProblem((140, 16), (320, 16)), 32),
        ("sm_120a", LinearProblem((70, 16), (264, 16)), 4),
    ],
    ids=lambda each: str(getattr(each, "weight", each)),
)
def test_a_norm_over_groups_of_channels(arch, problem, group):
    normed = (Y - MEAN) * apply("rsqrt", VARIANCE + 1e-5) * operand(0) + SUM / 64
    epilogue = (Result(Y, problem.dtype, "channels", normed, group),)
    task = Forward(replace(problem, bias=True, epilogue=epilogue, operands=(per_channel(problem),)))
    with on_gpu(arch, sm_count=2) as gpu:
        check(gpu, task, None)
        inputs = task_inputs(task, gpu.device)
        inputs[2][group + 1] = torch.nan
        spoilt = bind(task, inputs)(inputs)[0].isnan().movedim(problem.channel_axis, 0).flatten(1).any(1)
    assert spoilt.nonzero().flatten().tolist() == list(range(group, 2 * group))


@pytest.mark.parametrize(
    ("problem", "group"),
    [
        (LinearProblem((9, 8), (264, 8)), 1),
        (LinearProblem((9, 8), (280, 8)), 7),
        (LinearProblem((9, 8), (1024, 8)), 512),
        (ROUTES["grouped"][0], 1),
        (ROUTES["grouped"][0], 4),
        (ROUTES["depthwise"][0], 1),
        (ROUTES["depthwise"][0], 4),
    ],
)
def test_a_norm_over_channels_that_no_tile_holds_is_refused(problem, group):
    task = Forward(replace(problem, epilogue=(Result(Y, "bfloat16", "channels", Y - MEAN, group),)))
    with pytest.raises(UnsupportedProblem, match="channels"):
        planning.plan(task, Gpu.named("sm_90a"))


@pytest.mark.parametrize(
    ("epilogue", "message"),
    [
        (lambda: (Y, Y + 1, Y + 2), "one or two results"),
        (lambda: (Result(Y, "bfloat16", "channels", Y - MEAN, 3),), "divide the channels"),
        (lambda: (Result(Y, "bfloat16", "channels", Y - MEAN, finished_dtype="float16"),), "only to a result over"),
        (lambda: (Result(Y, "bfloat16", "batch", MEAN, finished_dtype="int8"),), "finished_dtype must be one of"),
        (lambda: (Result(Y, "bfloat16", "batch", MEAN), Y), "plain results, then"),
        (lambda: (Y, Result(Y, "bfloat16", "batch", MEAN), Result(Y, "bfloat16", "pixels", MEAN)), "alike"),
        (lambda: (Y, Result(Y, "bfloat16", "pixels", MEAN, 3)), "divide the channels"),
        (lambda: (Y, Result(Y, "bfloat16", "batch", MEAN * operand(0))), "vary only as it does"),
        (lambda: (Y, Result(Y, "bfloat16", "batch", Y)), "cannot read the product"),
        (lambda: (Y - MEAN,), "a finish that reads its statistics"),
        (lambda: (Result(Y, "bfloat16", "rows", MEAN),), "may reduce over"),
    ],
)
def test_what_makes_no_sense_is_refused(epilogue, message):
    with pytest.raises(ValueError, match=message):
        LinearProblem((4, 8), (8, 8), epilogue=epilogue(), operands=(TensorType((4, 8), "float32"),))


def test_each_block_and_sample_that_meet_have_a_slot_of_their_own():
    random = Random(0)
    for _ in range(200):
        samples, pixels, block = random.randint(1, 9), random.randint(1, 150), random.choice((32, 64))
        slots = Slots.of(samples * pixels, samples, block)
        meeting = {(row // block, row // pixels) for row in range(samples * pixels)}
        blocks = range(samples * pixels // block + 2)
        assert {(each, sample) for each in blocks for sample in range(*slots.samples_of(each))} == meeting
        assert {(each, sample) for sample in range(samples) for each in range(*slots.blocks_of(sample))} == meeting
        assert max(Counter(sample for _, sample in meeting).values()) <= slots.most_per_sample
        assert len({slots.slot(0, *pair) for pair in meeting} & set(range(slots.per_phase))) == len(meeting)
