"""The lazy ranking against scoring everything."""

from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cute_kernels import planning
from cute_kernels.architectures import ARCHITECTURES, Gpu
from cute_kernels.epilogue import ACCUMULATOR, MEAN, SUM, VARIANCE, Result, operand
from cute_kernels.planning.ranking import MARGIN
from cute_kernels.problems import ConvProblem, LinearProblem
from cute_kernels.problems.tasks import Forward
from cute_kernels.problems.tensor_type import TensorType
from tests.kernels.checks import three_passes

from .test_planner import conv_problems

SIZES = st.sampled_from([1, 8, 24, 100, 257, 1000, 4096, 14336])
LINEARS = st.builds(lambda m, n, k: LinearProblem((m, k), (n, k), bias=True, activation="gelu"), SIZES, SIZES, SIZES)
GPUS = st.builds(Gpu.named, st.sampled_from(list(ARCHITECTURES)), st.sampled_from([None, None, 3, 114]))


@settings(max_examples=40)
@given(conv_problems() | LINEARS, GPUS)
def test_no_candidate_is_faster_than_its_bound(problem, gpu):
    for task in three_passes(problem):
        for route in planning.rank(task, gpu).routes.values():
            for each in route.unscored(plausible=True):
                assert all(each.at_least <= candidate.seconds for candidate in each.score())


@settings(max_examples=15)
@given(conv_problems() | LINEARS, GPUS)
def test_a_choice_has_one_time_however_it_is_reached(problem, gpu):
    for task in three_passes(problem):
        ranking = planning.rank(task, gpu)
        candidates = list(islice(ranking, 0, 40, 5))
        among = list(ranking.among(frozenset(choice.kernel for _, choice in candidates)))
        assert set(candidates) <= set(among) and among == sorted(among, key=lambda candidate: candidate.seconds)
        assert all(ranking.seconds(choice) == seconds for seconds, choice in among)


@pytest.mark.slow
@settings(max_examples=25)
@given(conv_problems() | LINEARS, GPUS, st.integers(0, 12))
def test_near_best_is_what_a_full_search_gives(problem, gpu, skipped):
    for task in three_passes(problem):
        ranking = planning.rank(task, gpu)
        best, kernels = ranking.best, frozenset(choice.kernel for _, choice in islice(ranking, skipped, 400, 9))
        near = list(ranking.near_best(kernels))
        assert set(near) == {choice for seconds, choice in ranking.among(kernels) if seconds <= MARGIN * best.seconds}
        assert best.choice.kernel not in kernels or ranking.seconds(near[0]) == best.seconds


@pytest.mark.parametrize("input", [(1, 128, 512, 512), (64, 128, 7, 7), (1, 128, 4, 4)], ids=str)
def test_statistics_and_norms_are_charged(input):
    def seconds(*epilogue):
        task, gpu = Forward(ConvProblem(input, (128, 128, 1, 1), epilogue=epilogue)), Gpu.named("sm_90a")
        return planning.predicted_seconds(task, gpu, next(planning.choices(task, gpu)))

    y, launch = ACCUMULATOR, Gpu.named("sm_90a").rates.launch_seconds
    summed, centred = (seconds(y, Result(y, "bfloat16", "pixels", finish)) for finish in (MEAN, VARIANCE))
    assert seconds(y) + launch < summed < centred
    assert seconds(y) < seconds(Result(y, "bfloat16", "channels", y - MEAN))


def test_a_wide_result_is_not_cut_into_half_sectors():
    """This epilogue leaves registers only for the smallest tiles, of 256 by 8 or 64 by 32."""
    product, channels = (128, 256, 56, 56), (1, 256, 1, 1)
    operands = (*[TensorType(product, "bfloat16")] * 3, *[TensorType(channels, "float32")] * 10)
    tree = sum(map(operand, range(len(operands))), ACCUMULATOR)
    sums = [Result(tree * operand(index), "float32", over="batch", finish=SUM) for index in range(3)]
    problem = ConvProblem((128, 64, 56, 56), (256, 64, 1, 1), epilogue=(tree, *sums), operands=operands)
    assert planning.plan(Forward(problem), Gpu.named("sm_90a")).launches[0].spec.tile_n >= 16
