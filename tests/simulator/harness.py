"""Launches PTX by hand, for the simulator's own tests."""

import ctypes
import re
import struct

import numpy as np
import torch

from cute_kernels.runtime.driver import TENSOR_MAP_BYTES, Geometry


def launch(gpu, ptx, arguments, *, grid=1, threads=32, cluster=1, shared_bytes=0, dependent=False):
    """An argument is a tensor, an int, or a pair of a tensor map and its tensor."""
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
            ctypes.memmove(slot, struct.pack("q", argument), 8)
    pointers = (ctypes.c_void_p * len(slots))(*slots)
    kernel = gpu.load(re.search(r"\.entry\s+(\w+)", ptx)[1], b"", ptx, shared_bytes)
    geometry = Geometry(grid, threads, cluster, shared_bytes, dependent)
    gpu.launch(kernel, geometry, ctypes.addressof(pointers), 0, tensors)
    return gpu.launches[-1]
