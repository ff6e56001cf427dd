"""Packing, patching and caching, seen by a driver that records what it is given."""

import ctypes
import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import cute_kernels as ck
from cute_kernels.architectures import Gpu
from cute_kernels.errors import UnsupportedProblem
from cute_kernels.layouts.arithmetic import Unsigned
from cute_kernels.layouts.tensor_map import Box, TiledMap
from cute_kernels.ops import launching
from cute_kernels.planning.plans import Choice, Launch, MapArgument, Placement, Plan
from cute_kernels.planning.region import Pointer
from cute_kernels.problems import LinearProblem
from cute_kernels.problems.tasks import Forward
from cute_kernels.problems.tensor_type import TensorType
from cute_kernels.registry import Registry
from cute_kernels.runtime import bind, cache, forget_plans
from cute_kernels.runtime.active import use_driver
from cute_kernels.runtime.driver import Geometry
from cute_kernels.runtime.parameters import ParameterBlock
from cute_kernels.specs.kernel import Binary, KernelSpec
from tests.harness import WatchedDriver, on_gpu, random_normal

MAP = TiledMap(element="uint16", extents=(8, 4), strides=(16,), element_strides=(1, 1), box=(8, 4))
ARGUMENTS = (-3, MapArgument(MAP, Pointer(0, 16)), Pointer(2, 4), 2**40, MapArgument(MAP, Pointer(1, 0)), Pointer(3, 0))
SIZES = (4, 128, 8, 8, 128, 8)
TASK = Forward(LinearProblem((1, 8), (8, 8)))


def run(task, tensors):
    """Through the cache of plans, as the ops do."""
    return launching._launch(task, lambda: task, tensors)


class Spec(KernelSpec):
    family, name, threads, cluster, shared_bytes = "none", "recorded", 128, 2, 1024
    boxes = (Box(8, 4, 2),) * 2


class RecordingDriver:
    """A tensor map is just its address here, so every parameter reads back as an integer."""

    def __init__(self):
        self.launches, self.writes, self.placements, self.resident = [], [], [], 3

    def describe(self, device):
        return Gpu.named("sm_90a")

    def empty(self, shape, strides, dtype, device):
        return torch.empty_strided(shape, strides, dtype=dtype)

    def enter(self, device):
        return 77, None

    def leave(self, token):
        pass

    def load(self, *binary):
        return "kernel"

    def resident_clusters(self, kernel, geometry):
        return self.resident

    def encode(self, slot, description, address, verb="encode"):
        assert slot % 128 == 0
        self.writes.append(verb)
        ctypes.c_int64.from_address(slot).value = address

    def repoint(self, slot, description, address):
        self.encode(slot, description, address, "repoint")

    def launch(self, kernel, geometry, parameters, stream, tensors):
        time.sleep(0)  # lets another thread in, as the real driver does
        table = (ctypes.c_void_p * len(SIZES)).from_address(parameters)
        values = [
            int.from_bytes(ctypes.string_at(at, min(size, 8)), "little", signed=True) for at, size in zip(table, SIZES)
        ]
        self.launches.append(SimpleNamespace(geometry=geometry, values=values, stream=stream, tensors=tensors))


@pytest.fixture
def driver(monkeypatch):
    driver, spec = RecordingDriver(), Spec()

    def resolve(registry, task, gpu, placements, choice):
        driver.placements.append(placements)
        plan = Plan(Choice("test"), (TensorType((5,), "float32"),), (Launch(spec, 10, ARGUMENTS, "test"),))
        return plan, {spec: Binary("recorded", b"", "", SIZES, "none")}

    monkeypatch.setattr(Registry, "resolve", resolve)
    with use_driver(driver):
        yield driver


def inputs():
    return [torch.zeros(given.shape, dtype=torch.bfloat16) for given in TASK.inputs]


def assert_points_at_its_tensors(launch):
    input, weight, result, workspace = (tensor.data_ptr() for tensor in launch.tensors)
    assert launch.values == [-3, input + 16, result + 4, 2**40, weight, workspace]


def test_a_warm_call_patches_only_the_addresses_that_changed(driver):
    first, weight = inputs()
    bound = bind(TASK, [first, weight])
    assert not driver.launches
    for input in (first, inputs()[0]):
        (result,) = bound([input, weight])
        assert result is driver.launches[-1].tensors[2]
        assert_points_at_its_tensors(driver.launches[-1])
    assert driver.writes == ["encode", "encode", "repoint"]
    assert (driver.launches[0].geometry, driver.launches[0].stream) == (Geometry(6, 128, 2, 1024, True), 77)


@pytest.mark.parametrize("box", [Box(8, 8, 2), Box(16, 4, 2), Box(8, 4, 4)])
def test_a_map_must_move_the_box_that_the_kernel_was_built_for(driver, monkeypatch, box):
    monkeypatch.setattr(Spec, "boxes", (Box(8, 4, 2), box))
    with pytest.raises(ValueError, match="recorded moves Box"):
        bind(TASK, inputs())


def test_a_map_must_have_the_kernel_s_swizzle():
    plain = TiledMap(element="uint16", extents=(64, 4), strides=(128,), element_strides=(1, 1), box=(64, 4))
    assert not plain.moves(Box(64, 4, 2)) and replace(plain, swizzle=128).moves(Box(64, 4, 2))


def test_dependent_launches_can_be_switched_off(driver, monkeypatch):
    for setting in ("0", "1"):
        monkeypatch.setenv("CUTE_KERNELS_PDL", setting)
        run(TASK, inputs())
    assert [launch.geometry.dependent for launch in driver.launches] == [False, True]


def test_a_cluster_that_fits_nowhere_is_refused(driver):
    driver.resident = 0
    with pytest.raises(UnsupportedProblem, match="no room for a cluster"):
        bind(TASK, inputs())


def test_threads_never_see_each_others_addresses(driver):
    bound = bind(TASK, inputs())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(bound, [inputs() for _ in range(200)]))
    assert len(driver.launches) == 200
    for launch in driver.launches:
        assert_points_at_its_tensors(launch)


@pytest.mark.parametrize(
    ("argument", "size"),
    [(2**31, 4), (-(2**31) - 1, 4), (2**63, 8), (Unsigned(2**32), 4), (1, 128), (Pointer(0, 0), 4), (ARGUMENTS[1], 8)],
)
def test_an_argument_that_does_not_fit_is_refused(argument, size):
    with pytest.raises(ValueError, match=f"parameter 1 of kernel has {size} bytes"):
        ParameterBlock("kernel", (Unsigned(2**32 - 1), argument), (4, size))


def test_tensors_must_be_the_tasks(driver):
    with pytest.raises(ValueError, match="the task takes"):
        bind(TASK, inputs()[::-1])


def test_placements_hold_alignment_and_no_meaningless_stride(driver):
    input = torch.zeros(64, dtype=torch.bfloat16).as_strided((1, 8), (13, 2), 2)
    bind(TASK, [input, inputs()[1].T])
    assert driver.placements == [(Placement((8, 2), 4), Placement((1, 8), 16))]


def test_the_cache_tells_apart_all_that_a_plan_depends_on(driver, monkeypatch):
    def plans_anew(tensors):
        before = len(driver.placements)
        run(TASK, tensors)
        return len(driver.placements) > before

    input, weight = inputs()
    assert plans_anew([input, weight])
    assert not plans_anew(inputs())
    assert plans_anew([input, weight.T])
    assert plans_anew([input, weight.new_zeros(65)[1:].view(8, 8)])
    for variable in ("CUTE_KERNELS_JIT", "CUTE_KERNELS_REGISTRY"):
        monkeypatch.setenv(variable, "changed")
        assert plans_anew([input, weight])
    with use_driver(RecordingDriver()):
        assert plans_anew([input, weight])
    forget_plans()
    assert plans_anew([input, weight])


def test_the_cache_is_bounded_and_keeps_what_is_in_use():
    forget_plans()
    cache.remember("in use", True)
    for key in range(3 * cache.CAPACITY):
        cache.remember(key, True)
        assert key % 1000 or cache.recall("in use")
    assert (cache.recall(0), cache.recall(2 * cache.CAPACITY)) == (None, True)
    assert len(cache._recent) + len(cache._older) <= 2 * cache.CAPACITY
    forget_plans()
    assert cache.recall("in use") is cache.recall(2 * cache.CAPACITY + 1) is None


@pytest.mark.parametrize("stray", [-2, 16])
def test_the_harness_poisons_results_and_notices_a_stray_write(driver, stray):
    watched = WatchedDriver(driver, torch.device("cpu"), sm_count=4)
    with use_driver(watched):
        (result,) = run(TASK, inputs())
    assert result.isnan().all()
    assert watched.launches == [("recorded", Geometry(6, 128, 2, 1024, True))]
    ctypes.memset(result.data_ptr() + stray, 0, 2)
    with pytest.raises(AssertionError, match="wrote outside its 16-byte buffer"):
        watched.check_canaries()


def test_a_call_that_compiles_keeps_no_tensor_alive(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_KERNELS_REGISTRY", str(tmp_path))
    with on_gpu() as gpu:
        x = random_normal((8, 16), device=gpu.device)
        alive = weakref.ref(x)
        gc.disable()
        try:
            ck.linear(x, x)
            del x
            assert alive() is None
        finally:
            gc.enable()
