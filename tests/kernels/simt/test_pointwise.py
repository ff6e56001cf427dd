from random import Random

import pytest

from cute_kernels.epilogue import ACCUMULATOR, ACTIVATIONS, operand
from cute_kernels.planning.simt.pointwise import pointwise
from tests.harness import assert_exact, on_gpu, random_normal, small_integers
from tests.kernels.steps import assert_nothing_else_written, blank, laid_out, random_layout, run_step

TOTAL = ACCUMULATOR + operand(0)
EPILOGUE = (ACTIVATIONS["relu"](TOTAL * operand(1)), TOTAL)


def reduce_partials(builder, partials, bias, scale, *results):
    pointwise(builder, EPILOGUE, partials, (bias, scale), results, "test")


def check(gpu, partials, bias, scale, **layout):
    results = [blank(partials.shape[1:], dtype, gpu.device, **layout) for dtype in ("bfloat16", "float32")]
    plan = run_step(gpu, reduce_partials, partials, bias, scale, *results)
    total = partials.double().sum(0) + bias
    for result, expected in zip(results, ((total * scale).relu(), total)):
        assert_exact(result, expected)
        assert_nothing_else_written(result)
    return plan


def tensors(gpu, parts, shape, *operand_shapes):
    described = zip(((parts, *shape), *operand_shapes), ("float32", "float16", "bfloat16"))
    return [small_integers(size, dtype, gpu.device, seed) for seed, (size, dtype) in enumerate(described)]


@pytest.mark.sampled(default=7)
@pytest.mark.parametrize("parts", [1, 2, 4, 5, 9, 33, 300])
@pytest.mark.parametrize("sm_count", [1, 132])
def test_any_number_of_partials_in_vectors(parts, sm_count):
    with on_gpu(sm_count=sm_count) as gpu:
        check(gpu, *map(laid_out, tensors(gpu, parts, (13, 40), (1, 40), (13, 40))))
    if gpu.simulated:
        (launch,) = gpu.launches
        assert launch.count("ld.global") == launch.count("ld.global.v4") > 0
        assert launch.count("st.global") == launch.count("st.global.v4") > 0


@pytest.mark.sampled(default=8)
@pytest.mark.parametrize("seed", range(40))
def test_random_layouts_share_one_kernel(seed):
    random = Random(seed)
    shape = [random.choice((1, 2, 5, 8, 19)) for _ in range(random.randint(1, 4))]
    operand_shapes = [[random.choice((1, extent, extent)) for extent in shape] for _ in range(2)]
    with on_gpu(seed=seed) as gpu:
        dense = tensors(gpu, random.choice((1, 3, 18)), shape, *operand_shapes)
        placed = [laid_out(tensor, **random_layout(random, tensor.dim())) for tensor in dense]
        usual, unusual = check(gpu, *dense), check(gpu, *placed, **random_layout(random, len(shape)))
    assert usual.launches[-1].spec == unusual.launches[-1].spec


def test_an_operand_across_the_rows_is_transposed_first():
    with on_gpu() as gpu:
        partials, bias, scale = tensors(gpu, 1, (2, 49, 32), (1, 1, 32), (2, 49, 32))
        plan = check(gpu, partials, bias, laid_out(scale, (0, 2, 1)))
    assert [launch.spec.family for launch in plan.launches] == ["transpose", "pointwise"]


def test_no_accumulator_is_zero():
    def fill(builder, bias, result):
        pointwise(builder, (TOTAL,), None, (bias,), (result,), "test")

    with on_gpu() as gpu:
        bias, result = random_normal((1, 21), "float16", gpu.device), blank((7, 21), "float16", gpu.device)
        run_step(gpu, fill, bias, result)
    assert_exact(result, bias.expand(7, 21))
