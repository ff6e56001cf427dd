from random import Random

import pytest
import torch.nn.functional as F

from cute_kernels.planning.simt.copies import copy, copy_kernels
from tests.harness import assert_exact, on_gpu, random_normal
from tests.kernels.steps import assert_nothing_else_written, blank, laid_out, random_layout, run_step


def check_copy(gpu, source, columns=None, **layout):
    dtype = str(source.dtype).removeprefix("torch.")
    destination = blank((*source.shape[:-1], columns or source.shape[-1]), dtype, gpu.device, **layout)
    plan = run_step(gpu, copy, source, destination, purpose="test")
    assert_exact(destination, F.pad(source, (0, destination.shape[-1] - source.shape[-1])))
    assert_nothing_else_written(destination)
    assert set(plan.kernels) <= set(copy_kernels(dtype))
    return plan


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(
    ("shape", "source", "columns", "kernel"),
    [
        ((5, 9, 64), {}, 64, "vectors_pitched"),
        ((1001,), {}, 1001, "vectors_pitched"),
        ((5, 9, 64), {"gap": 16}, 64, "vectors_pitched"),
        ((5, 9, 64), {"offset": 1}, 64, "vectors_pitched"),
        ((5, 9, 70), {}, 72, "vectors_pitched"),
        ((5, 9, 70), {"gap": 2}, 96, "vectors_pitched"),
        ((5, 9, 70), {"gap": 2}, 70, "elements_pitched"),
        ((2, 31, 3), {"order": (0, 2, 1)}, 8, "vectors_strided"),
        ((6, 4, 10), {}, 16, "vectors_pitched"),
        ((6, 5, 1), {}, 8, "vectors_pitched"),
        ((3, 4, 5), {"order": (1, 0, 2)}, 5, "elements_strided"),
        ((2, 49, 70), {"order": (0, 2, 1)}, 136, "transposing"),
    ],
)
def test_each_layout_takes_its_kernel(shape, source, columns, kernel, dtype):
    with on_gpu() as gpu:
        plan = check_copy(gpu, laid_out(random_normal(shape, dtype, gpu.device), **source), columns)
    assert [kernel in launch.spec.name for launch in plan.launches] == [True]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("pixels", "channels"), [(136, 72), (49, 128), (128, 49), (67, 99)])
def test_transposing_has_no_bank_conflicts_and_uses_vectors_where_it_can(pixels, channels, dtype):
    with on_gpu() as gpu:
        check_copy(gpu, laid_out(random_normal((2, pixels, channels), dtype, gpu.device), (0, 2, 1)))
    if gpu.simulated:
        (launch,) = gpu.launches
        assert launch.count("ld.shared") and not +launch.bank_conflicts
        assert (launch.count("ld.global.v4") == launch.count("ld.global")) == (pixels % 8 == 0)
        assert (launch.count("st.global.v4") == launch.count("st.global")) == (channels % 8 == 0)


@pytest.mark.parametrize("distinct", [(1, 1, 1), (1, 20, 24), (3, 1, 24), (3, 20, 1)])
def test_expanded_source(distinct):
    with on_gpu() as gpu:
        check_copy(gpu, laid_out(random_normal(distinct, "float16", gpu.device)).expand(3, 20, 24), 32)


def test_more_axes_than_a_view_has():
    with on_gpu() as gpu:
        plan = check_copy(gpu, laid_out(random_normal((2, 3, 2, 2, 3, 2, 2, 3), device=gpu.device), range(7, -1, -1)))
    assert len(plan.launches) == 6


@pytest.mark.sampled(default=12)
@pytest.mark.parametrize("seed", range(60))
def test_random_layouts(seed):
    random = Random(seed)
    shape = [random.choice((1, 2, 3, 8, 17, 24, 66)) for _ in range(random.randint(1, 3))]
    shape = [random.randint(1, 3) for _ in range(random.randint(0, 2))] + shape
    with on_gpu(seed=seed) as gpu:
        values = random_normal(shape, random.choice(("bfloat16", "float32")), gpu.device, seed)
        source = laid_out(values, **random_layout(random, len(shape)))
        check_copy(gpu, source, shape[-1] + random.choice((0, 0, 5, 8)), **random_layout(random, len(shape)))
