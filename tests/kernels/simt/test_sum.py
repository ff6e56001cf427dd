from random import Random

import pytest

from cute_kernels.planning.simt.sums import sum_into
from tests.harness import assert_exact, assert_one_rounding, on_gpu, random_normal, small_integers
from tests.kernels.steps import assert_nothing_else_written, blank, laid_out, random_layout, run_step


def check_sum(gpu, source, shape, dtype="bfloat16", compare=assert_exact, **layout):
    result = blank(shape, dtype, gpu.device, **layout)
    plan = run_step(gpu, sum_into, source, result, purpose="test")
    compare(result, source.double().sum_to_size(shape))
    assert_nothing_else_written(result)
    return plan, result


@pytest.mark.parametrize(
    ("shape", "result", "launches"),
    [
        ((50, 64), (1, 64), 1),
        ((5000, 64), (1, 64), 2),
        ((5000, 70), (1, 70), 2),
        ((40000, 3), (1, 3), 2),
        ((6, 5, 49), (1, 5, 1), 1),
        ((40, 3, 2048), (1, 3, 1), 2),
        ((100003,), (1,), 2),
        ((300, 17), (300, 1), 1),
        ((3, 50, 24), (3, 1, 24), 1),
        ((9, 31), (9, 31), 1),
        ((1, 1), (1, 1), 1),
        ((0, 12), (1, 12), 1),
        ((4, 3, 0), (1, 3, 1), 1),
    ],
)
def test_sums(shape, result, launches):
    with on_gpu() as gpu:
        plan, _ = check_sum(gpu, laid_out(small_integers(shape, device=gpu.device)), result)
    assert (len(plan.launches), len(plan.kernels)) == (launches, 1)


@pytest.mark.sampled(default=2)
@pytest.mark.parametrize("dtypes", [("float16", "float32"), ("float32", "float16"), ("float32", "float32")])
@pytest.mark.parametrize("rows", [1, 5000])
def test_dtypes(dtypes, rows):
    with on_gpu() as gpu:
        check_sum(gpu, random_normal((rows, 44), dtypes[0], gpu.device), (1, 44), dtypes[1], assert_one_rounding)


def test_expanded_source():
    with on_gpu() as gpu:
        for result in ((1, 5, 1), (4, 1, 9), (1, 1, 1)):
            check_sum(gpu, laid_out(small_integers((1, 1, 1), device=gpu.device) + 3).expand(4, 5, 9), result)


def test_more_axes_than_a_view_has():
    with on_gpu() as gpu:
        check_sum(gpu, laid_out(small_integers((2,) * 10, device=gpu.device)), (1, 2) * 5)


def test_the_order_of_ctas_does_not_matter():
    results = []
    for seed in range(2):
        with on_gpu(seed=seed) as gpu:
            source = random_normal((9000, 16), "float32", gpu.device).repeat(3, 1)
            results.append(check_sum(gpu, source, (1, 16), "float32", assert_one_rounding)[1])
    assert_exact(*results)


@pytest.mark.sampled(default=10)
@pytest.mark.parametrize("seed", range(50))
def test_random_axes_and_layouts(seed):
    random = Random(seed)
    shape = [random.choice((1, 2, 3, 8, 21)) for _ in range(random.randint(1, 4))]
    with on_gpu(seed=seed) as gpu:
        source = laid_out(small_integers(shape, device=gpu.device, seed=seed), **random_layout(random, len(shape)))
        check_sum(gpu, source, [random.choice((1, extent)) for extent in shape], **random_layout(random, len(shape)))
