"""Makes meta tensors behave as CUDA tensors do, so that a recording sees the graphs that a GPU will run.

Fake CUDA tensors cannot serve: with no driver torch cannot differentiate them, and a CPU build of torch aborts.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial, partialmethod
from math import inf
from typing import Any
from unittest import mock

import torch
from torch import DispatchKey, Tensor

from ..errors import UnsupportedProblem
from ..ops.support import DISGUISE, META, gpu_for
from ..torch_private import (
    FakeTensor,
    choosing_convolution_layouts,
    decomposition_table,
    including_dispatch_key,
    is_any_autocast_enabled,
    ops_with_dispatch_key,
    parameter_names,
    scoped_library,
    set_enabled,
    suggest_memory_format,
    tree_leaves,
    tree_map_only,
)

aten = torch.ops.aten

_COMPOSITE = "CompositeImplicitAutograd"  # the key of an op that only calls others, on every device

# Autocast runs the lowered ops in its 16-bit type, the promoted ones in their widest input's, the rest in float32.
_LOWERED = (
    *("linear", "matmul", "mm", "bmm", "mv", "addmm", "addbmm", "baddbmm", "addmv", "addr", "einsum", "prelu"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("convolution", "_convolution", "conv_tbc", "chain_matmul", "linalg_multi_dot", "linalg_vecdot"),
    *("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell", "_thnn_fused_lstm_cell", "_thnn_fused_gru_cell"),
    *("scaled_dot_product_attention", "_scaled_dot_product_flash_attention"),
)
_PROMOTED = (
    *("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot", "tensordot"),
    *("grid_sampler", "index_put", "scatter_add"),
)

_open_blocks = 0


@contextmanager
def meta_as_cuda() -> Iterator[None]:
    """Gives meta tensors CUDA's rules inside the block. Blocks may nest; the outermost restores torch."""
    global _open_blocks
    # Meta tensors do not carry autocast's dispatch key, so turn it on for the whole thread.
    with nullcontext() if _open_blocks else _replaced(), including_dispatch_key(DispatchKey.AutocastCUDA):
        _open_blocks += 1
        try:
            yield
        finally:
            _open_blocks -= 1


def check_autocast(dtype: torch.dtype | None) -> None:
    """Checks the `autocast` argument of `record` or `estimate`. Without one, the caller's own block must be readable.

    With no GPU, torch turns a CUDA autocast block off, which leaves it exactly like one with `enabled=False`.
    """
    if dtype not in (None, torch.bfloat16, torch.float16):
        raise ValueError(f"autocast must be torch.bfloat16, torch.float16 or None, not {dtype!r}")
    torch.autocast_increment_nesting()
    is_in_a_block = torch.autocast_decrement_nesting() > 0
    if is_in_a_block and not (dtype or _open_blocks or is_any_autocast_enabled() or torch.cuda.is_available()):
        raise ValueError(
            "with no GPU torch turns CUDA autocast off, so there is no telling whether the enclosing autocast block is "
            "meant to be on. Make this call outside it, and for mixed precision pass autocast=torch.bfloat16 or float16"
        )


def is_recording_on_cpu(device: torch.device) -> bool:
    """Whether a model is being recorded on this device with its real values, which torch computes."""
    if not _open_blocks or device.type != "cpu":
        return False
    try:
        gpu_for(device)
    except UnsupportedProblem:
        return True
    return False


@contextmanager
def _replaced() -> Iterator[None]:
    rules: list[tuple[Any, str, Callable[..., Any]]] = [
        *((op, "AutocastCUDA", partial(_autocast, op)) for op in _autocast_ops()),
        (aten.scaled_dot_product_attention.default, _COMPOSITE, _attention),
        (aten.mish_backward.default, _COMPOSITE, _mish_backward),
        (aten.prelu.default, "AutogradMeta", _prelu),
        (aten._to_copy.default, "Meta", _read_tensor),
    ]
    with (
        scoped_library("aten", "IMPL") as library,
        mock.patch.object(torch.autocast, "__init__", partialmethod(_autocast_with_no_gpu, torch.autocast.__init__)),
        choosing_convolution_layouts(_convolution_layout),
    ):
        replace = partial(library.impl, with_keyset=True, allow_override=True)
        with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is being replaced
            for op, key, rule in rules:
                original = torch.library.get_kernel(op, "Meta" if key == _COMPOSITE else key)
                replace(op, torch.compiler.disable(partial(_apply, rule, original)), key)
        replace(aten._local_scalar_dense.default, torch.compiler.disable(_read_number), "BackendSelect")
        yield


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention by the op that a GPU would take. Torch's own selection has to ask the device."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -inf)
    fits_flash = query.element_size() == 2 and query.shape[-1] == value.shape[-1] <= 256
    if query.ndim == 4 and attn_mask is None and fits_flash:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if query.ndim == 4 and query.shape[1] == key.shape[1]:
        bias = None if attn_mask is None else attn_mask.expand(*query.shape[:3], key.shape[2])
        training = torch.is_grad_enabled() and any(each.requires_grad for each in (query, key, value))
        arguments = query, key, value, bias, training, dropout_p, is_causal
        return aten._scaled_dot_product_efficient_attention(*arguments, scale=scale)[0]
    options = {"scale": scale, "enable_gqa": enable_gqa}
    return aten._scaled_dot_product_attention_math(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]


def _apply(rule: Callable[..., Any], replaced: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs `rule(original, *args)` for an op on meta tensors, and the original kernel for any other device."""
    original = partial(replaced.call_boxed, keys)
    on_meta = any(isinstance(each, Tensor) and each.is_meta for each in tree_leaves((args, kwargs)))
    return rule(original, *args, **kwargs) if on_meta else original(*args, **kwargs)


def _attention(_: Any, *args: Any, **kwargs: Any) -> Tensor:
    return fused_attention(*args, **kwargs)


def _mish_backward(_: Any, gradient: Tensor, input: Tensor) -> Tensor:
    """CUDA's kernel computes in float32, where the meta device would round each step."""
    return decomposition_table[aten.mish_backward.default](gradient, input)


def _prelu(_: Any, input: Tensor, weight: Tensor) -> Tensor:
    """Decomposes PReLU, since the meta device's own has no gradient."""
    return aten.prelu.default.decompose(input, weight)


def _convolution_layout(original: Any, input: Tensor, weight: Tensor, backend: Any) -> torch.memory_format:
    """The layout of a traced convolution's result. cuDNN's is channels-last if the input's or the weight's is."""
    if input.device not in (META, DISGUISE):
        return original(input, weight, backend)
    layouts = map(suggest_memory_format, (input, weight))
    return next((each for each in layouts if each != torch.contiguous_format), torch.contiguous_format)


def _autocast_ops() -> Iterator[Any]:
    for qualified in ops_with_dispatch_key("AutocastCUDA"):
        if qualified.startswith("aten::"):
            name, _, overload = qualified.removeprefix("aten::").partition(".")
            yield getattr(getattr(aten, name), overload or "default")


def _autocast(op: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Makes the casts that torch's own kernel makes for CUDA tensors alone."""
    name, dtype = op.overloadpacket.__name__, torch.get_autocast_dtype("cuda")
    parameters = parameter_names(op)
    if "dtype" in parameters:  # sums and softmaxes, which widen as they read
        given = dict(zip(parameters, args)) | kwargs
        return original(**given | {"dtype": given.get("dtype") or (torch.float32 if _is_cast(args[0]) else None)})
    if name in _PROMOTED:
        wide = any(_is_cast(each) and each.dtype == torch.float32 for each in tree_leaves(args))
        dtype = torch.float32 if wide else dtype
    elif name not in _LOWERED:
        dtype = torch.float32
    args, kwargs = tree_map_only(_is_cast, lambda tensor: tensor.to(dtype), (args, kwargs))
    return original(*args, **kwargs)


def _is_cast(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_meta and value.is_floating_point() and value.dtype != torch.float64


def _autocast_with_no_gpu(
    self: Any, initialise: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None
) -> None:
    """Initialises autocast as on a GPU. Without one, "cuda" would turn itself off and "meta" would raise."""
    if device_type in ("cuda", "meta"):
        initialise(self, "cuda", dtype, False, cache_enabled)
        set_enabled(self, enabled)
    else:
        initialise(self, device_type, dtype, enabled, cache_enabled)


def _read_number(keys: Any, tensor: Tensor) -> Any:
    if tensor.is_meta:
        return _made_up_values(tensor, tensor.dtype).item()
    return aten._local_scalar_dense.default.redispatch(keys.remove(DispatchKey.BackendSelect), tensor)


def _read_tensor(original: Callable[..., Tensor], tensor: Tensor, **options: Any) -> Tensor:
    if options.get("device") == torch.device("cpu") and not isinstance(tensor, FakeTensor):
        return _made_up_values(tensor, options.get("dtype") or tensor.dtype)
    return original(tensor, **options)


def _made_up_values(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Placeholder values: 1, which is a safe size or divisor, or False, which makes a check find no fault."""
    warnings.warn(
        "the model reads the value of a meta tensor, and is given 1 or False; if its layers or their sizes depend on "
        "that value, record it on the CPU",
        stacklevel=1,
    )
    return torch.full(tensor.shape, tensor.dtype != torch.bool, dtype=dtype, device="cpu")
