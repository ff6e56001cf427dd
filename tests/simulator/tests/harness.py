"""Launches PTX by hand, for the simulator's own tests."""

import ctypes
import re
import struct
from math import prod

import numpy as np
import torch

from cute_kernels.runtime.driver import TENSOR_MAP_BYTES
from tests.simulator.launch import ShapedGeometry


def launch(gpu, ptx, arguments, **shape):
    """An argument is a tensor, an int, a float32, or a pair of a tensor map and its tensor."""
    storage = np.zeros((len(arguments) + 1) * TENSOR_MAP_BYTES, np.uint8)
    first = storage.ctypes.data + -storage.ctypes.data % TENSOR_MAP_BYTES
    slots = [first + index * TENSOR_MAP_BYTES for index in range(len(arguments))]
    tensors = []
    for slot, argument in zip(slots, arguments):
        if isinstance(argument, tuple):
            tensors.append(argument[1])
            gpu.encode(slot, argument[0], argument[1].data_ptr())
        elif isinstance(argument, torch.Tensor):
            tensors.append(argument)
            ctypes.memmove(slot, struct.pack("q", argument.data_ptr()), 8)
        else:
            ctypes.memmove(slot, struct.pack("f4x" if isinstance(argument, float) else "q", argument), 8)
    return launch_packed(gpu, ptx, re.search(r"\.entry\s+(\w+)", ptx)[1], slots, tensors, **shape)


def launch_packed(gpu, ptx, symbol, slots, tensors, *, grid=1, threads=32, cluster=1, shared_bytes=0, dependent=False):
    """`slots` are the parameters' addresses. The grid and the cluster are counts, or have three axes."""
    grid, cluster = ((shape, 1, 1) if isinstance(shape, int) else tuple(shape) for shape in (grid, cluster))
    geometry = ShapedGeometry(
        prod(grid), threads, prod(cluster), shared_bytes, dependent, grid_shape=grid, cluster_shape=cluster
    )
    pointers = (ctypes.c_void_p * len(slots))(*slots)
    gpu.launch(gpu.load(symbol, b"", ptx, shared_bytes), geometry, ctypes.addressof(pointers), 0, tensors)
    return gpu.launches[-1]


def kernel(body, parameters="", arch="sm_90a", directives=""):
    """Wraps a body in a kernel. `parameters` are names: those that start with "map" are tensor maps, others 64 bits.

    Each is in the register of its name, a map by its generic address. `%t` is the thread, and `%s` shared memory.
    """
    names = parameters.split()
    declared = [f".param .align 64 .b8 p_{n}[128]" if n.startswith("map") else f".param .u64 p_{n}" for n in names]
    loads = [
        f"mov.b64 %{n}, p_{n}; cvta.param.u64 %{n}, %{n};" if n.startswith("map") else f"ld.param.u64 %{n}, [p_{n}];"
        for n in names
    ]
    return f""".version 8.8
        .target {arch}
        .address_size 64
        .extern .shared .align 1024 .b8 memory[];
        .visible .entry test({", ".join(declared)}) {directives}
        {{
        .reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<16>, %t, %s; .reg .b64 %d<8>{"".join(f", %{n}" for n in names)};
        {" ".join(loads)}
        mov.u32 %t, %tid.x; mov.u32 %s, memory;
        {body}
        ret;
        }}"""


def wait(address, parity):
    return f"{{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [{address}], {parity}; @!p bra again; }}"


def with_thread_sync_fences(ptx):
    """Adds the two fences that the ISA asks for and other compilers omit: after each wait, and before each access."""
    ptx = re.sub(r"tcgen05\.wait::[^;]*;", r"\g<0> tcgen05.fence::before_thread_sync;", ptx)
    return re.sub(r"(@\S+\s+)?tcgen05\.(mma|ld|st)\.", r"tcgen05.fence::after_thread_sync; \g<0>", ptx)
