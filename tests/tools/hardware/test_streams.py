"""Graphs, streams and threads. The tests that the simulator can run build the kernels for all of these."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from cuda.bindings import driver as cuda

import cute_kernels as ck
from cute_kernels.problems.tasks import Forward
from cute_kernels.runtime import bind
from cute_kernels.runtime.active import active_driver, use_driver
from cute_kernels.runtime.cuda import CudaDriver
from tests.harness import assert_exact, on_gpu, small_integers
from tests.kernels.checks import choice_with

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
BUSY_CYCLES = 200_000_000  # about a tenth of a second


def tensors(device, seed):
    """The input is contiguous, so the first layer takes a copy and a workspace."""
    shapes = [(2, 32, 9, 11), (32, 32, 3, 3), (32, 32, 1, 1)]
    x, first, second = (small_integers(shape, seed=4 * seed + at, limit=1) for at, shape in enumerate(shapes))
    return [x.to(device), first.contiguous(memory_format=torch.channels_last).to(device), second.to(device)]


def chain(x, first, second):
    """Each launch may start before the one whose result it reads has ended."""
    y = ck.conv2d(x, first, padding=1, activation="relu")
    return ck.conv2d(y, second, residual=y)


def expected(seed):
    x, first, second = (tensor.double() for tensor in tensors("cpu", seed))
    y = F.conv2d(x, first, padding=1).relu().bfloat16().double()
    return F.conv2d(y, second) + y


def plain_empty(shape, strides, dtype, device):
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def refill(inputs, sources):
    for tensor, source in zip(inputs, sources):
        tensor.copy_(source)


def test_threads_that_have_never_used_the_gpu():
    with on_gpu(sm_count=4) as gpu, ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(chain, *tensors(gpu.device, seed)) for seed in range(2)]
        for seed, call in enumerate(calls):
            assert_exact(call.result(), expected(seed))


def chain_and_cluster(gpu, x, first, second):
    """Binding a plan with clusters asks the driver how many fit. This one is bound anew each time."""
    task = Forward(ck.ConvProblem(x.shape, first.shape, padding=1))
    inputs = [chain(x, first, second).sign(), first]
    return bind(task, inputs, choice=choice_with(task, gpu, tile_m=64, tile_n=32, multicast="a"))(inputs)[0]


def expected_of_cluster(seed):
    return F.conv2d(expected(seed).sign(), tensors("cpu", seed)[1].double(), padding=1)


def test_what_is_captured_has_a_workspace_and_a_cluster():
    with on_gpu(sm_count=4) as gpu:
        assert_exact(chain_and_cluster(gpu, *tensors(gpu.device, 0)), expected_of_cluster(0))
    assert len(gpu.launches) == 4 and gpu.launches[-1].geometry.cluster == 2


@needs_a_gpu
@pytest.mark.parametrize("warm", [False, True])
def test_a_graph_replays_with_new_values(warm):
    # A new driver has no plans, and none of the modules that earlier tests loaded.
    with use_driver(CudaDriver()), on_gpu(sm_count=4) as gpu:
        inputs, graph = tensors(gpu.device, 0), torch.cuda.CUDAGraph()
        if warm:
            chain_and_cluster(gpu, *inputs)
        loading = mock.create_autospec(lambda image: None, side_effect=cuda.cuModuleLoadData)
        with mock.patch.object(cuda, "cuModuleLoadData", loading), torch.cuda.graph(graph):
            result = chain_and_cluster(gpu, *inputs)
        assert loading.called != warm
        for seed in (1, 2, 3):
            assert_exact(chain(*tensors(gpu.device, 9)), expected(9))  # points the same plans at other memory
            refill(inputs, tensors(gpu.device, seed))
            graph.replay()
            assert_exact(result, expected_of_cluster(seed))


@needs_a_gpu
def test_launches_wait_for_a_busy_side_stream_and_the_host_does_not():
    with on_gpu(sm_count=4) as gpu:
        inputs, later, stream = tensors(gpu.device, 0), tensors(gpu.device, 1), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            chain(*inputs)  # the first use of a kernel loads it, which may wait for the GPU
            refill(inputs, [tensor.clone() for tensor in inputs])
            torch.cuda._sleep(5 * BUSY_CYCLES)
            refill(inputs, later)
            result = chain(*inputs)
            assert not stream.query()
        stream.synchronize()
        assert_exact(result, expected(1))


def test_launches_back_to_back_never_read_early():
    with on_gpu(sm_count=4) as gpu:
        # The harness's NaN fills would stand between the launches, and keep them from overlapping.
        active_driver().empty = plain_empty
        inputs, wanted = [tensors(gpu.device, seed) for seed in range(2)], [expected(seed) for seed in range(2)]
        chain(*inputs[1])
        if not gpu.simulated:
            torch.cuda._sleep(BUSY_CYCLES)  # so that all the launches are queued before the first one starts
        results = [chain(*inputs[turn % 2]) for turn in range(1 if gpu.simulated else 100)]
        for turn, result in enumerate(results):
            assert_exact(result, wanted[turn % 2])
