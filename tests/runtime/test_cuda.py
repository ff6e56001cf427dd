"""The CUDA driver object with no GPU: real bindings convert each call's arguments, and the answers are scripted."""

import ctypes
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver as bindings

from cute_kernels.errors import UnsupportedProblem
from cute_kernels.layouts.tensor_map import ELEMENT_BYTES, Im2colMap, TiledMap
from cute_kernels.runtime import cuda
from cute_kernels.runtime.compatibility import load_binary
from cute_kernels.runtime.driver import Geometry
from cute_kernels.specs.kernel import Binary


def has_driver():
    try:
        bindings.cuDriverGetVersion()
    except RuntimeError:
        return False
    return True


pytestmark = pytest.mark.skipif(has_driver(), reason="its made-up handles must not reach a real driver")

DEVICE = torch.device("cuda", 1)
CONTEXT, STREAM, ADDRESS = 0x7000, 0x9000, 0x7F12_3456_7800
MODE = bindings.CUstreamCaptureMode
SMALL = TiledMap(element="bfloat16", extents=(72, 33), strides=(144,), element_strides=(1, 1), box=(64, 8), swizzle=128)
LARGE = TiledMap(element="uint16", extents=(64, 1024), strides=(128,), element_strides=(1, 1), box=(64, 8))


def read(element, address, count):
    return tuple((element * count).from_address(address))


class Scripted:
    """Stands where the driver library would. `calls` lists (name, arguments), and `failing` maps names to statuses."""

    def __init__(self, monkeypatch):
        self.calls, self.failing, self.version, self.current = [], {}, 13000, CONTEXT
        encoders = {"cuTensorMapEncodeTiled": self.tiled, "cuTensorMapEncodeIm2col": self.im2col}
        self.entry_points = {
            name: cuda._PROTOTYPES[name](function)
            for name, function in {**encoders, "cuTensorMapReplaceAddress": self.replace}.items()
        }
        answers = {
            "cuInit": lambda flags: (),
            "cuDeviceGet": lambda index: (bindings.CUdevice(index),),
            "cuDevicePrimaryCtxRetain": lambda device: (bindings.CUcontext(CONTEXT),),
            "cuCtxGetCurrent": lambda: (bindings.CUcontext(self.current),),
            "cuCtxPushCurrent": lambda context: (),
            "cuCtxPopCurrent": lambda: (bindings.CUcontext(CONTEXT),),
            "cuDriverGetVersion": lambda: (self.version,),
            "cuThreadExchangeStreamCaptureMode": lambda mode: (MODE.CU_STREAM_CAPTURE_MODE_GLOBAL,),
            "cuModuleLoadData": lambda image: (bindings.CUmodule(1),),
            "cuModuleGetFunction": lambda module, name: (bindings.CUfunction(2),),
            "cuFuncSetAttribute": lambda function, attribute, value: (),
            "cuOccupancyMaxActiveClusters": lambda function, configuration: (60,),
            "cuLaunchKernelEx": lambda configuration, function, parameters, extra: (),
            "cuGetProcAddress": lambda name, *_: (
                ctypes.cast(self.entry_points[name.decode()], ctypes.c_void_p).value,
                0,
            ),
        }
        for name, answer in answers.items():
            monkeypatch.setattr(bindings, name, self.scripted(name, getattr(bindings, name), answer))
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: STREAM + index, raising=False)

    def scripted(self, name, real, answer):
        def call(*arguments):
            # A wrong argument is a TypeError or an OverflowError, raised before the bindings look for the library.
            with pytest.raises(RuntimeError):
                real(*arguments)
            return bindings.CUresult(self.status(name, *arguments)), *answer(*arguments)

        call.__name__ = name
        return call

    def status(self, name, *arguments):
        self.calls.append((name, arguments))
        return self.failing.get(name, 0)

    def encoded(self, name, slot, dtype, rank, address, extents, strides, box, steps, modes):
        ctypes.memset(slot, 0xFF, 128)
        tensor = read(ctypes.c_uint64, extents, rank), read(ctypes.c_uint64, strides, rank - 1)
        return self.status(name, dtype, address, *tensor, *box, read(ctypes.c_uint32, steps, rank), *modes)

    def tiled(self, *arguments):
        box = [read(ctypes.c_uint32, arguments[6], arguments[2])]
        return self.encoded("cuTensorMapEncodeTiled", *arguments[:6], box, arguments[7], arguments[8:])

    def im2col(self, *arguments):
        box = [*(read(ctypes.c_int, corner, arguments[2] - 2) for corner in arguments[6:8]), *arguments[8:10]]
        return self.encoded("cuTensorMapEncodeIm2col", *arguments[:6], box, arguments[10], arguments[11:])

    def replace(self, slot, address):
        ctypes.memset(slot, 0xFF, 128)
        return self.status("cuTensorMapReplaceAddress", address)

    def arguments_of(self, name):
        return [arguments for called, arguments in self.calls if called == name]


@pytest.fixture
def library(monkeypatch):
    return Scripted(monkeypatch)


@pytest.fixture
def slot():
    memory = (ctypes.c_uint8 * 128)()
    yield ctypes.addressof(memory)


def whole_call(driver, slot):
    stream, token = driver.enter(DEVICE)
    kernel = driver.load("kernel", b"\x7fELF\0cubin", "", 200_000)
    geometry = Geometry(120, 384, 2, 200_000, dependent=True)
    clusters = driver.resident_clusters(kernel, geometry)
    driver.encode(slot, SMALL, ADDRESS)
    driver.repoint(slot, SMALL, ADDRESS + 16)
    driver.launch(kernel, geometry, slot, stream, [])
    driver.leave(token)
    return clusters


def test_a_launch_carries_its_geometry_stream_and_attributes(library, slot):
    assert whole_call(cuda.CudaDriver(), slot) == 60
    ((launch, kernel, parameters, extra),) = library.arguments_of("cuLaunchKernelEx")
    assert (int(kernel), parameters, extra, int(launch.hStream)) == (2, slot, 0, STREAM + 1)
    assert (launch.gridDimX, launch.gridDimY, launch.gridDimZ) == (120, 1, 1)
    assert (launch.blockDimX, launch.blockDimY, launch.blockDimZ, launch.sharedMemBytes) == (384, 1, 1, 200_000)
    cluster, dependent = launch.attrs
    assert (launch.numAttrs, cluster.id, dependent.id) == (2, 4, 6)
    assert (cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z) == (2, 1, 1)
    assert dependent.value.programmaticStreamSerializationAllowed == 1
    assert library.arguments_of("cuFuncSetAttribute")[0][1:] == (8, 200_000)


def test_a_plain_launch_on_the_default_stream_has_no_attributes(library, slot):
    cuda.CudaDriver().launch(bindings.CUfunction(2), Geometry(2**31 - 1, 128, 1, 0, dependent=False), slot, 0, [])
    launch = library.arguments_of("cuLaunchKernelEx")[0][0]
    assert (launch.gridDimX, launch.numAttrs, int(launch.hStream)) == (2**31 - 1, 0, 0)


@pytest.mark.parametrize(("current", "switches"), [(CONTEXT, 0), (0, 1), (0x5000, 1)])
def test_the_devices_context_is_made_current_only_for_the_call(library, current, switches):
    library.current = current
    driver = cuda.CudaDriver()
    driver.leave(driver.enter(DEVICE)[1])
    assert [int(context) for (context,) in library.arguments_of("cuCtxPushCurrent")] == [CONTEXT] * switches
    assert len(library.arguments_of("cuCtxPopCurrent")) == switches
    assert library.arguments_of("cuDeviceGet") == [(1,)]


def test_a_module_loads_once_per_context_with_capture_relaxed(library):
    driver = cuda.CudaDriver()
    for library.current in (CONTEXT, CONTEXT, 0x5000):
        driver.load("kernel", b"cubin", "", 0)
    assert len(library.arguments_of("cuModuleLoadData")) == 2
    assert library.calls[1] == ("cuThreadExchangeStreamCaptureMode", (MODE.CU_STREAM_CAPTURE_MODE_RELAXED,))
    assert library.calls[-1] == ("cuThreadExchangeStreamCaptureMode", (MODE.CU_STREAM_CAPTURE_MODE_GLOBAL,))


def test_maps_reach_the_encoders_in_the_order_of_cuda_h(library, slot):
    driver = cuda.CudaDriver()
    driver.encode(slot, SMALL, ADDRESS)
    assert library.arguments_of("cuTensorMapEncodeTiled") == [
        (9, ADDRESS, (72, 33), (144,), (64, 8), (1, 1), 0, 3, 2, 0)
    ]
    tensor = {"extents": (16, 9, 7, 2**32), "strides": (64, 576, 2**36), "element_strides": (1, 2, 3, 1)}
    box = {"lower": (-1, -2), "upper": (-3, 4), "channels": 16, "pixels": 128}
    modes = {"swizzle": 64, "l2_promotion": 256, "nan_fill": True}
    driver.encode(slot, Im2colMap(element="float32", driver_type="tfloat32", **tensor, **box, **modes), ADDRESS)
    assert library.arguments_of("cuTensorMapEncodeIm2col") == [
        (11, ADDRESS, (16, 9, 7, 2**32), (64, 576, 2**36), (-1, -2), (-3, 4), 16, 128, (1, 2, 3, 1), 0, 2, 3, 1)
    ]


def test_enumerations_match_the_bindings():
    def named(enumeration, prefix, sizes):
        return {size: getattr(enumeration, f"CU_TENSOR_MAP_{prefix}{size}B") if size else 0 for size in sizes}

    types = {
        name: getattr(bindings.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{name.upper()}") for name in ELEMENT_BYTES
    }
    assert types == cuda._DATA_TYPES
    assert named(bindings.CUtensorMapInterleave, "INTERLEAVE_", (0, 16, 32)) == cuda._INTERLEAVES
    spans = named(bindings.CUtensorMapSwizzle, "SWIZZLE_", (0, 32, 64, 128))
    wide_atoms = {(128, 32): bindings.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B_ATOM_32B}
    assert {(span, 16): value for span, value in spans.items()} | wide_atoms == cuda._SWIZZLES
    assert named(bindings.CUtensorMapL2promotion, "L2_PROMOTION_L2_", (0, 64, 128, 256)) == cuda._L2_PROMOTIONS


@pytest.mark.parametrize(
    ("version", "description", "cleared"), [(12080, SMALL, 1), (13030, SMALL, 1), (13040, SMALL, 0), (13000, LARGE, 0)]
)
def test_the_small_tensor_bit_is_cleared_after_encoding_and_after_repointing(
    library, slot, version, description, cleared
):
    library.version = version
    driver = cuda.CudaDriver()
    for write in (driver.encode, driver.repoint):
        write(slot, description, ADDRESS)
        ones = 2**64 - 1
        assert read(ctypes.c_uint64, slot, 16) == (ones, ones - (cleared << 21), *[ones] * 14)


def test_every_failure_is_raised_by_name(library, slot):
    library.current = 0
    whole_call(cuda.CudaDriver(), slot)
    names = {name for name, _ in library.calls}
    assert len(names) == 16
    for name in names:
        library.failing = {name: 201}
        with pytest.raises(RuntimeError, match=rf"{name}.* failed with CUDA_ERROR_INVALID_CONTEXT \(201\)"):
            whole_call(cuda.CudaDriver(), slot)


@pytest.mark.parametrize(
    ("toolkit", "version", "advice"),
    [
        ("13.1", 12080, r"built with CUDA 13\.1.*up to 12\.8.*needs driver 580 or newer"),
        ("12.9", 11080, r"built with CUDA 12\.9.*up to 11\.8.*needs driver 525 or newer"),
        ("14.0", 13000, r"needs a driver for CUDA 14 or newer"),
        ("12.9", 12040, r"built with CUDA 12\.9.*up to 12\.4.*update the driver"),
        ("12.9", 13000, r"\(200\)$"),
        ("", 12040, r"\(200\)$"),
    ],
)
def test_a_refused_cubin_names_the_driver_that_it_needs_if_that_may_be_why(library, toolkit, version, advice):
    library.version, library.failing = version, {"cuModuleLoadData": 200}
    with pytest.raises(RuntimeError, match=f"CUDA_ERROR_INVALID_IMAGE.*{advice}"):
        load_binary(cuda.CudaDriver(), Binary("kernel", b"cubin", "", (), "a compiler", toolkit), 0)


def test_devices_are_described_or_refused(monkeypatch):
    def describe(major, minor):
        properties = SimpleNamespace(major=major, minor=minor, multi_processor_count=114)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
        return cuda.CudaDriver().describe(DEVICE)

    assert (describe(9, 0).arch.name, describe(9, 0).sm_count) == ("sm_90a", 114)
    with pytest.raises(UnsupportedProblem, match=r"compute capability 8\.6"):
        describe(8, 6)
    with pytest.raises(UnsupportedProblem, match="on cpu"):
        cuda.CudaDriver().describe(torch.device("cpu"))
