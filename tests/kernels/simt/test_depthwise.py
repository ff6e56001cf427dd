from math import inf
from random import Random

import pytest

from cute_kernels.epilogue import ACCUMULATOR, operand
from cute_kernels.planning.simt import sliding, stencils
from cute_kernels.problems import ConvProblem
from cute_kernels.problems.tasks import Forward, InputGradient, WeightGradient
from cute_kernels.problems.tensor_type import TensorType
from cute_kernels.runtime import bind
from tests.harness import VIEWS, assert_one_rounding, on_gpu, random_normal, reference, task_inputs, viewed
from tests.kernels.checks import check_exact, three_passes


def problem_of(extents, taps, channels=16, multiplier=1, batch=2, transposed=False, **fields):
    weight = (channels, multiplier) if transposed else (channels * multiplier, 1)
    return ConvProblem((batch, channels, *extents), (*weight, *taps), groups=channels, transposed=transposed, **fields)


PROBLEMS = {
    "convnext": problem_of((9, 15), (7, 7), 96, padding=3, bias=True),
    "3x3": problem_of((9, 19), (3, 3), 40, padding=1, bias=True, residual=True, activation="relu"),
    "3x3_stride_2": problem_of((10, 19), (3, 3), stride=2, padding=1),
    "dilated": problem_of((9, 37), (3, 3), dilation=(3, 2), padding=((0, 4), (5, 1))),
    "stride_and_dilation_coprime": problem_of((11, 61), (2, 3), stride=(3, 2), dilation=(2, 3), padding=(1, 4)),
    "stride_and_dilation_share_a_factor": problem_of((9, 41), (3, 3), stride=(2, 4), dilation=2, padding=3),
    "wide_stride": problem_of((70,), (4,), stride=11, padding=2),
    "long_filter": problem_of((50,), (31,), padding=((30, 0),)),
    "long_strided_filter": problem_of((70,), (17,), stride=3, padding=5, dtype="float16"),
    "volume": problem_of((4, 5, 9), (2, 3, 3), 8, stride=(2, 1, 1), padding=1),
    "multiplier": problem_of((7, 9), (3, 3), 12, 3, padding=1, stride=(2, 1), bias=True, residual=True),
    "odd_channels": problem_of((5, 9), (3, 3), 5, padding=1, bias=True, residual=True, activation="relu"),
    "contiguous": problem_of((7, 7), (3, 3), 24, padding=1, stride=2, memory_format="contiguous"),
    "float32": problem_of((6, 15), (7, 7), 12, padding=3, bias=True, dtype="float32"),
    "sliding_5x5": problem_of((13, 11), (5, 5), 12, padding=2, bias=True, residual=True, dtype="float16"),
    "sliding_dilated": problem_of((23, 17), (6, 5), dilation=(3, 2), padding=((17, 2), (0, 11))),
    "sliding_transposed": problem_of((9, 4), (5, 7), transposed=True, padding=((6, 0), (1, 2)), bias=True),
    "transposed": problem_of((4, 9), (4, 4), transposed=True, stride=2, padding=1, output_padding=1, bias=True),
}


@pytest.mark.sampled(default=3, ci=8)
@pytest.mark.parametrize("name", PROBLEMS)
def test_three_passes(name):
    with on_gpu() as gpu:
        for task in three_passes(PROBLEMS[name]):
            check_exact(gpu, task)
    assert sum("depthwise" in launch.symbol for launch in gpu.launches) == 3


def test_dense_channels_last_stages_only_the_weight():
    with on_gpu() as gpu:
        check_exact(gpu, Forward(PROBLEMS["3x3"]))
    assert len(gpu.launches) == 2


@pytest.mark.parametrize("name", ["3x3", pytest.param("sliding_5x5", marks=pytest.mark.slow)])
@pytest.mark.parametrize("view", VIEWS)
def test_any_placement(view, name):
    with on_gpu() as gpu:
        for task in three_passes(PROBLEMS[name]):
            inputs = task_inputs(task, gpu.device)
            check_exact(gpu, task, inputs=[viewed(each, view) if each.dim() == 4 else each for each in inputs])


@pytest.mark.sampled(default=1, ci=2)
@pytest.mark.parametrize("shapes", [((2, 1, 5, 1), (9,)), ((1,), (2, 24, 1, 1))])
@pytest.mark.parametrize("multiplier", [1, 3])
def test_broadcast_operands_and_two_results(shapes, multiplier):
    operands = (TensorType(shapes[0], "float32"), TensorType(shapes[1], "bfloat16"))
    epilogue = (ACCUMULATOR * operand(0) + operand(1), ACCUMULATOR - operand(1))
    problem = problem_of((5, 9), (3, 3), 24 // multiplier, multiplier, padding=1, epilogue=epilogue, operands=operands)
    with on_gpu() as gpu:
        check_exact(gpu, Forward(problem))


def test_random_values_are_rounded_once():
    with on_gpu() as gpu:
        for task in three_passes(PROBLEMS["convnext"]):
            inputs = task_inputs(task, gpu.device, random_normal)
            assert_one_rounding(*bind(task, inputs)(inputs), *reference(task, inputs))


@pytest.mark.parametrize(
    "problem", [problem_of((5, 7), (3, 3)), problem_of((9, 10), (7, 7))], ids=["strips", "sliding"]
)
def test_an_infinity_reaches_only_the_sums_that_hold_it(problem):
    with on_gpu() as gpu:
        for task, image in ((Forward(problem), 0), (WeightGradient(problem), 1), (InputGradient(problem), 0)):
            inputs = task_inputs(task, gpu.device)
            inputs[image][1, 3, -1, -1] = inf
            check_exact(gpu, task, inputs=inputs)


def test_each_pixel_is_loaded_once_per_filter_row():
    with on_gpu() as gpu:
        check_exact(gpu, Forward(problem_of((3, 13), (3, 7), 64, batch=4, bias=True)))
    if gpu.simulated:  # one warp: 3 rows of 13 pixels and 7 weights, and the bias of 7 outputs
        assert gpu.launches[-1].count("ld.global") == 3 * (13 + 7) + 7


@pytest.mark.parametrize("height", [1, 3, 20])
def test_columns_of_any_height(monkeypatch, height):
    """With one SM, wgrad's threads also take several columns each."""
    monkeypatch.setattr(sliding, "_height", lambda *_: height)
    with on_gpu(sm_count=1) as gpu:
        for task in three_passes(problem_of((20, 9), (7, 7), 200, padding=3, bias=True)):
            check_exact(gpu, task)
    assert sum("sliding" in launch.symbol for launch in gpu.launches) == 3


@pytest.mark.sampled(default=0, ci=2)
@pytest.mark.parametrize("shapes", [((24, 1, 1), (2, 1, 5, 1)), ((1,), (9,)), ((2, 24, 1, 1), (1,))])
def test_broadcast_operands_of_a_sliding_kernel(shapes):
    operands = (TensorType(shapes[0], "float32"), TensorType(shapes[1], "bfloat16"))
    epilogue = (ACCUMULATOR * operand(0) + operand(1),)
    with on_gpu() as gpu:
        check_exact(gpu, Forward(problem_of((5, 9), (7, 7), 24, padding=3, epilogue=epilogue, operands=operands)))
    assert "sliding" in gpu.launches[-1].symbol


@pytest.mark.sampled(default=1, ci=4)
@pytest.mark.parametrize("seed", range(24))
def test_random_sliding_geometry(seed):
    random = Random(seed)
    dilation, padding = random.choices((1, 1, 2, 3), k=2), [random.choices(range(10), k=2) for _ in range(2)]
    extents = [max(6 * step - sum(ends), 0) + random.randint(1, 20) for step, ends in zip(dilation, padding)]
    problem = problem_of(extents, (7, 7), random.choice((2, 8, 67)), dilation=dilation, padding=padding, bias=True)
    with on_gpu(seed=seed) as gpu:
        for task in three_passes(problem):
            check_exact(gpu, task)
    assert sum("sliding" in launch.symbol for launch in gpu.launches) == 3


@pytest.mark.parametrize(
    ("problem", "launches"),
    [
        (problem_of((5, 19), (3, 3), batch=7, padding=1), 3 + 3 + 2),
        (problem_of((1, 19), (7, 7), batch=7, padding=3), 2 + 2 + 2),
    ],
    ids=["strips", "sliding"],
)
def test_a_batch_may_take_several_launches(monkeypatch, problem, launches):
    monkeypatch.setattr(stencils, "LAUNCH_LIMIT", 100)
    with on_gpu() as gpu:
        for task in three_passes(problem):
            check_exact(gpu, task)
    assert sum("depthwise" in launch.symbol for launch in gpu.launches) == launches


@pytest.mark.sampled(default=2, ci=6)
@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 60))])
def test_random_geometry(seed):
    random = Random(seed)
    rank, transposed = 1 + seed % 3, random.random() < 0.4
    taps, stride, dilation = ([random.randint(1, most) for _ in range(rank)] for most in (9 // rank, 4, 3))
    extents = [(each - 1) * step + random.randint(1, 24 // rank) for each, step in zip(taps, dilation)]
    padding = [(random.randrange(each), 0) if transposed else random.choices(range(5), k=2) for each in extents]
    geometry = {"stride": stride, "dilation": dilation, "padding": padding, "transposed": transposed}
    problem = problem_of(extents, taps, random.choice((2, 8, 11)), random.choice((1, 1, 2)), **geometry)
    with on_gpu(seed=seed) as gpu:
        for task in three_passes(problem):
            check_exact(gpu, task)
