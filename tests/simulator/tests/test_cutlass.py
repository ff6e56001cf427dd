"""CUTLASS's own convolution kernels, which run on Hopper and Blackwell, give exact results here.

nvcc compiles cutlass_conv.cu to PTX, and CUTLASS's host code chooses the grid, the parameters and what each tensor map
describes. So a wrong result is the simulator's misreading of the hardware.
"""

import ctypes
import fcntl
import shutil
import subprocess
from ctypes import POINTER, c_int, c_uint32, c_uint64, c_void_p
from importlib.metadata import distribution
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from cute_kernels.layouts.tensor_map import Im2colMap, TiledMap
from cute_kernels.runtime.driver import TENSOR_MAP_BYTES
from tests.harness import small_integers
from tests.simulator import MissingThreadSyncFence, simulated_gpu
from tests.simulator.tensor_copy import Im2colCopy, token

from .harness import launch_packed, with_thread_sync_fences

pytestmark = pytest.mark.slow

ELEMENTS = {
    1: "uint16",
    6: "float16",
    7: "float32",
    11: "tfloat32",
}  # this and the next by the values of cuda.h's enumerations
SWIZZLES = ((0, 16), (32, 16), (64, 16), (128, 16), (128, 32))


def fields(kind, names):
    return [(name, kind) for name in names.split()]


class MapRequest(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "slot address"),
        *fields(POINTER(c_uint64), "extents strides"),
        *fields(POINTER(c_uint32), "element_strides box"),
        *fields(POINTER(c_int), "lower upper"),
        *fields(c_uint32, "rank type channels pixels interleave swizzle fill"),
    )

    def description(self):
        common = {
            "element": ELEMENTS[self.type],
            "extents": tuple(self.extents[: self.rank]),
            "strides": tuple(self.strides[: self.rank - 1]),
            "element_strides": tuple(self.element_strides[: self.rank]),
            "interleave": 16 * self.interleave,
            "swizzle": SWIZZLES[self.swizzle][0],
            "swizzle_atom": SWIZZLES[self.swizzle][1],
            "nan_fill": bool(self.fill),
        }
        if self.box:
            return TiledMap(**common, box=tuple(self.box[: self.rank]))
        lower, upper = (tuple(corner[: self.rank - 2]) for corner in (self.lower, self.upper))
        return Im2colMap(**common, lower=lower, upper=upper, channels=self.channels, pixels=self.pixels)


DescribeMap = ctypes.CFUNCTYPE(None, POINTER(MapRequest))


class Request(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "a b result"),
        *fields(c_int * 5, "image filters"),
        *fields(c_int * 3, "before after stride dilation"),
        ("describe_map", DescribeMap),
    )


class Launch(ctypes.Structure):
    _fields_ = (
        *fields(c_uint32 * 3, "grid cluster"),
        *fields(c_uint32, "threads shared_bytes"),
        ("parameters", ctypes.c_ubyte * 4096),
    )


def build(sm, library, ptx):
    """Of the machine, nvcc needs only g++."""
    toolkit = Path(distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13"))
    source = Path(distribution("nvidia-cutlass").locate_file("cutlass_library/source"))
    command = [
        *(toolkit / "bin/nvcc", Path(__file__).with_name("cutlass_conv.cu"), "-o", library),
        *("-std=c++17", "-DNDEBUG", "--expt-relaxed-constexpr", f"-DSM={sm}"),
        f"-gencode=arch=compute_{sm}a,code=compute_{sm}a",
        *("--keep", "--shared", "-Xcompiler=-fPIC", f"-L{toolkit}/lib"),
        *(f"-I{source}/include", f"-I{source}/tools/util/include"),
    ]
    with TemporaryDirectory() as scratch:
        subprocess.run(command, cwd=scratch, check=True)
        shutil.copy(Path(scratch, "cutlass_conv.ptx"), ptx)


class Kernels(NamedTuple):
    host: ctypes.CDLL
    ptx: str
    arch: str
    dtype: torch.dtype


def built(sm, dtype, tmp_path_factory, worker_id):
    """nvcc takes minutes, so xdist's workers share one run of it."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder if worker_id == "master" else folder.parent
    library, ptx = folder / f"cutlass_sm{sm}.so", folder / f"cutlass_sm{sm}.ptx"
    with open(folder / f"cutlass_sm{sm}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not ptx.exists():
            build(sm, library, ptx)
    return Kernels(ctypes.CDLL(str(library)), ptx.read_text(), f"sm_{sm}a", dtype)


@pytest.fixture(scope="module")
def hopper(tmp_path_factory, worker_id):
    return built(90, torch.float16, tmp_path_factory, worker_id)


@pytest.fixture(scope="module")
def blackwell(tmp_path_factory, worker_id):
    return built(100, torch.float32, tmp_path_factory, worker_id)


class Problem(NamedTuple):
    image: tuple  # channels last, as are the filters
    filters: tuple
    before: tuple
    after: tuple
    stride: tuple
    dilation: tuple


def problem(image, filters, before=0, after=None, stride=1, dilation=1):
    options = (before, before if after is None else after, stride, dilation)
    return Problem(image, filters, *(np.broadcast_to(values, len(image) - 2).tolist() for values in options))


def factors_and_result(name, problem, dtype):
    x = small_integers(problem.image, "float64", seed=1).requires_grad_()
    w = small_integers(problem.filters, "float64", seed=2).requires_grad_()
    sides = [side for pair in zip(problem.before[::-1], problem.after[::-1]) for side in pair]
    convolve = getattr(F, f"conv{len(problem.stride)}d")
    y = convolve(F.pad(x.movedim(-1, 1), sides), w.movedim(-1, 1), None, problem.stride, 0, problem.dilation)
    y = y.movedim(1, -1)
    dy = small_integers(y.shape, "float64", seed=3)
    dx, dw = torch.autograd.grad(y, (x, w), dy)
    tensors = {"fprop": (x, w, y), "dgrad": (dy, w, dx), "wgrad": (dy, x, dw)}[name]
    return [tensor.detach().to(dtype).contiguous() for tensor in tensors]


def run(kernels, name, problem, edit_ptx=None):
    """Whether the result is exact, and the launch's record."""
    (host, ptx, arch, dtype), plan = kernels, Launch()
    a, b, expected = factors_and_result(name, problem, dtype)
    tensors = [a, b, torch.full_like(expected, torch.nan)]

    @DescribeMap
    def describe_map(request):  # an error here is only printed, and the simulator then refuses the blank map
        ctypes.memmove(request[0].slot, token(request[0].description(), request[0].address), TENSOR_MAP_BYTES)

    request = Request(*(tensor.data_ptr() for tensor in tensors), *map(tuple, problem), describe_map)
    assert getattr(host, f"plan_{name}")(ctypes.byref(request), ctypes.byref(plan)), "CUTLASS refuses the problem"
    shape = {field: getattr(plan, field) for field in ("grid", "cluster", "threads", "shared_bytes")}
    with simulated_gpu(arch, edit_ptx=edit_ptx) as gpu:
        record = launch_packed(gpu, ptx, name, [ctypes.addressof(plan.parameters)], tensors, **shape)
    return torch.equal(tensors[2], expected), record


# The kinds of problem in CUTLASS's unit tests. Its sm90 dgrad takes no stride.
PLANAR = {
    "1x1": problem((1, 8, 8, 64), (64, 1, 1, 64)),
    "fewer filters than a tile": problem((1, 8, 8, 64), (16, 1, 1, 64)),
    "ragged filters": problem((2, 8, 8, 64), (96, 1, 1, 64)),
    "many clusters": problem((7, 8, 8, 192), (256, 1, 1, 192)),
    "3x3": problem((2, 8, 8, 64), (128, 3, 3, 64)),
    "padded, half a K step": problem((2, 8, 8, 32), (96, 3, 3, 32), 1),
    "uneven padding": problem((2, 8, 8, 64), (128, 2, 5, 64), 1, 2),
    "dilated": problem((2, 16, 16, 64), (128, 2, 5, 64), 1, 0, dilation=(2, 3)),
}
STRIDED = {
    "strided": problem((2, 7, 7, 64), (128, 2, 5, 64), 1, 0, (2, 3)),
    "strided, many tiles": problem((3, 17, 19, 64), (64, 3, 3, 64), 1, stride=2),
    "strided and dilated": problem((2, 16, 15, 64), (128, 2, 5, 64), 1, 0, (2, 3), (2, 3)),
}
UNEVEN = (1, 0, 1), (0, 2, 0)
VOLUMES = {
    "1x1x1": problem((2, 1, 8, 8, 64), (64, 1, 1, 1, 64)),
    "3x3x3": problem((2, 3, 5, 8, 32), (96, 3, 3, 3, 32)),
    "uneven padding": problem((2, 3, 5, 8, 32), (96, 3, 4, 5, 32), *UNEVEN),
    "strided": problem((2, 16, 10, 16, 32), (96, 3, 4, 5, 32), *UNEVEN, (2, 2, 3)),
    "dilated": problem((2, 8, 10, 16, 32), (96, 3, 4, 5, 32), *UNEVEN, dilation=(2, 2, 3)),
    "strided and dilated": problem((2, 16, 10, 16, 32), (96, 3, 4, 5, 32), *UNEVEN, (2, 2, 3), (2, 2, 3)),
}
PROBLEMS = {"fprop": PLANAR | STRIDED, "dgrad": PLANAR, "wgrad": VOLUMES}


@pytest.mark.parametrize(("name", "case"), [(name, case) for name, cases in PROBLEMS.items() for case in cases])
def test_results_are_exact(hopper, name, case):
    exact, record = run(hopper, name, PROBLEMS[name][case])
    assert exact
    assert any(".im2col." in opcode and "multicast" in opcode for opcode in record.instructions)
    assert record.count("wgmma.mma_async")


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", VOLUMES)
def test_results_through_tensor_memory_are_exact(blackwell, case):
    exact, record = run(blackwell, "wgrad", VOLUMES[case], with_thread_sync_fences)
    assert exact
    assert record.count("tcgen05.mma") and any("commit" in op and "multicast" in op for op in record.instructions)
    if case != "1x1x1":  # one cluster takes over all the tiles, and so uses each accumulator again
        assert record.count("tcgen05.alloc") == 2 < record.geometry.grid // 4


@pytest.mark.exhaustive
def test_tcgen05_as_cutlass_writes_it_lacks_the_fences(blackwell):
    with pytest.raises(MissingThreadSyncFence):
        run(blackwell, "wgrad", VOLUMES["1x1x1"])


def walk(restart):
    """An im2col walk, one pixel at a time. An axis that passes its last base goes on from `restart`."""

    def bases(copy, start):
        position, rows = list(start), []
        for _ in range(copy.map.pixels):
            rows.append(position.copy())
            for axis, (lower, upper) in enumerate(zip(copy.map.lower, copy.map.upper)):
                position[axis] += copy.map.element_strides[axis + 1]
                if (excess := position[axis] - copy.map.extents[axis + 1] - upper) < 0:
                    break
                position[axis] = restart(lower, excess)
            else:
                position[-1] += 1
        return np.array(rows).T

    return bases


@pytest.mark.parametrize(("name", "case"), [("fprop", "strided, many tiles"), ("wgrad", "strided")])
def test_a_strided_walk_must_restart_at_the_lower_corner(hopper, name, case, monkeypatch):
    """The other reading carries the stride's overshoot into the next row. The two agree at stride 1."""
    monkeypatch.setattr(Im2colCopy, "_walk", walk(lambda lower, excess: lower))
    assert run(hopper, name, PROBLEMS[name][case])[0]
    monkeypatch.setattr(Im2colCopy, "_walk", walk(lambda lower, excess: lower + excess))
    assert not run(hopper, name, PROBLEMS[name][case])[0]
    assert run(hopper, name, PROBLEMS[name]["uneven padding"])[0]
