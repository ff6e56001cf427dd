"""Every private name of torch that the package uses. Any release of torch may change these.

tests/test_torch_private.py says which of them a new torch has changed, and that no other module uses one.
"""

import copy
import inspect
import os
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib import import_module
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad, profiler

Function = TypeVar("Function", bound=Callable[..., Any])

# Import these from here by the name on the left. Each is looked up only then, so a program that compiles nothing does
# not import a compiler, and a name that torch has dropped breaks only what needs it.
NAMES = {
    # Checks that a call makes before it bypasses the dispatcher. Their public forms, if any, are several times slower.
    "is_any_autocast_enabled": "torch._C:_is_any_autocast_enabled",
    "is_in_transform": "torch._C:_are_functorch_transforms_active",
    "has_storage": "torch._C:_has_storage",
    "is_zero_tensor": "torch:Tensor._is_zerotensor",
    # For the ops' own autograd kernels, and for tracing an epilogue.
    "nn_builtins": "torch._C:_nn",
    "BelowAutograd": "torch._C:_AutoDispatchBelowAutograd",
    "FakeTensor": "torch._subclasses:FakeTensor",
    # What a pass over ATen graphs needs.
    "OpOverload": "torch._ops:OpOverload",
    "detect_fake_mode": "torch._guards:detect_fake_mode",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "autocast_disabled": "torch._C:_DisableAutocast",
    "real_tensors": "torch._subclasses.fake_tensor:unset_fake_temporarily",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    # What the backend drives.
    "inductor_config": "torch._inductor.config",
    "autograd_config": "torch._functorch.config",
    "list_mode_options": "torch._inductor:list_mode_options",
    "compile_fx": "torch._inductor.compile_fx:compile_fx",
    "compile_fx_inner": "torch._inductor.compile_fx:compile_fx_inner",
    "CustomGraphPass": "torch._inductor.custom_graph_pass:CustomGraphPass",
    "get_hash_for_files": "torch._inductor.custom_graph_pass:get_hash_for_files",
    "select_decomp_table": "torch._inductor.decomposition:select_decomp_table",
    "reorder_for_locality": "torch._inductor.fx_passes.post_grad:reorder_for_locality",
    "lowerings": "torch._inductor.lowering:lowerings",
    "make_boxed_func": "torch._functorch.aot_autograd:make_boxed_func",
    # What a recording needs to give meta tensors CUDA's rules.
    "scoped_library": "torch.library:_scoped_library",
    "including_dispatch_key": "torch._C:_IncludeDispatchKeyGuard",
    "ops_with_dispatch_key": "torch._C:_dispatch_get_registrations_for_dispatch_key",
    "decomposition_table": "torch._decomp:decomposition_table",
    "suggest_memory_format": "torch._prims_common:suggest_memory_format",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    # What `estimate` and `compare` need.
    "tree_flatten": "torch.utils._pytree:tree_flatten",
    "tree_unflatten": "torch.utils._pytree:tree_unflatten",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "MultiOutput": "torch._inductor.ir:MultiOutput",
    "NopKernelSchedulerNode": "torch._inductor.scheduler:NopKernelSchedulerNode",
}

REPLICATE = "_replicate_for_data_parallel"  # the method of a module by which `nn.DataParallel` copies it


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        globals()[name] = resolve_name(NAMES[name])
    except (ImportError, AttributeError) as error:
        raise ImportError(f"cute_kernels needs {NAMES[name]}, which torch {torch.__version__} lacks") from error
    return globals()[name]


def prepare_read_only_host() -> None:
    """Lets torch import its compilers' modules where no temporary folder can be written, as tracing a graph needs.

    They look for one, and make Inductor's cache folder in it. They write nothing, so any folder that exists will do.
    """
    try:
        tempfile.gettempdir()
    except FileNotFoundError:
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", os.sep)  # importing Dynamo sets this variable on any host
        with mock.patch.object(tempfile, "tempdir", os.sep):  # this module asks for it even when the variable is set
            import_module("torch._inductor.codecache")


def is_in_forward_mode() -> bool:
    """Whether forward-mode differentiation is on, so that a tensor may carry a tangent."""
    return forward_ad._current_level >= 0


def is_intercepted() -> bool:
    """Whether a mode, a transform, a tracer or the profiler expects to see an op."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
    )


def current_stream(device_index: int) -> int:
    """The stream's handle. `torch.cuda.current_stream` takes microseconds to build an object around it."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def replace_tensors(model: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
    """Maps the parameters, their gradients and the buffers in place, as `model.to` does."""
    model._apply(function)


def is_loading_unzipped_file() -> bool:
    """Whether `torch.load` is reading its older format, in which tensors get their values only after unpickling."""
    return any(frame.f_code.co_name == "_legacy_load" for frame, _ in traceback.walk_stack(inspect.currentframe()))


def constant_to_dynamo(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without its import of Dynamo, which takes seconds."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_to_dynamo
def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which Dynamo in torch 2.11 takes to be true under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


_added_overridables: set[Callable[..., Any]] = set()


@constant_to_dynamo
def start_dispatching_activations() -> None:
    """Makes the running Dynamo trace send these activations to `__torch_function__`, as eager mode does.

    Dynamo's list of overridable functions lacks them, so an epilogue that calls one would break the graph. Only a
    trace reads that list, and Dynamo's lock allows one trace at a time. The list is restored before this trace ends,
    even by a graph break or an error, so no other thread sees the change.
    """
    names = ("hardswish", "hardsigmoid", "sigmoid", "tanh", "relu_", "leaky_relu_", "hardtanh_", "elu_")
    wanted = {*(getattr(nn.functional, name) for name in names), torch.clamp_, torch.sigmoid_}
    trace = resolve_name("torch._dynamo.symbolic_convert:InstructionTranslator").current_tx()
    trace.output.add_cleanup_hook(stop_dispatching_activations)
    _added_overridables.update(wanted - _overridables())
    _overridables().update(wanted)


@constant_to_dynamo
def stop_dispatching_activations() -> None:
    _overridables().difference_update(_added_overridables)
    _added_overridables.clear()


def _overridables() -> set[Callable[..., Any]]:
    return resolve_name("torch._dynamo.variables.torch:get_overridable_functions")()


def never_a_graph(function: Function) -> Function:
    """Lets Dynamo inline the function but never start a graph at it, where callers would share one recompile limit."""
    frames = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased


def parameter_names(op: Any) -> list[str]:
    return [parameter.name for parameter in op._schema.arguments]


def keeping_signature(program: Any) -> Any:
    """Inside this context, replacing an output of an exported program renames it in the program's signature too."""
    return program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook())


def with_tensors(program: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """An exported program that shares this one's graph, with its weights, constants and example inputs mapped."""
    mapped, tree_map_only = copy.copy(program), resolve_name(NAMES["tree_map_only"])
    tensors = dict(program.state_dict), dict(program.constants), program.example_inputs
    mapped._state_dict, mapped._constants, mapped._example_inputs = tree_map_only(Tensor, function, tensors)
    return mapped


def set_enabled(autocast: torch.autocast, enabled: bool) -> None:
    """Overrides the constructor, which turns autocast off for a device that is not there."""
    autocast._enabled = enabled


def choosing_convolution_layouts(rule: Callable[..., torch.memory_format]) -> AbstractContextManager[Any]:
    """Inside the block, `rule(torchs_own, input, weight, backend)` lays out a traced convolution's result."""
    name = "_conv_determine_backend_memory_format"
    return mock.patch.object(torch._C, name, partial(rule, getattr(torch._C, name)))


def compile_by_inductor(graph: torch.fx.GraphModule, examples: list[Tensor]) -> Callable[..., Any]:
    """Compiles the graph with Inductor directly, without Dynamo and without CUDA graphs."""
    return resolve_name("torch._inductor:compile")(graph, examples, {"triton.cudagraphs": False})


def is_accumulating_a_gradient() -> bool:
    """Whether autograd is now storing a leaf's gradient in its `grad`."""
    return type(torch._C._current_autograd_node()).__name__ == "AccumulateGrad"


def uncompiled(model: Any) -> Any:
    """The module that `torch.compile` wrapped, if it did."""
    return getattr(model, "_orig_mod", model)


@contextmanager
def forgetting_compilations() -> Iterator[None]:
    """Drops the graphs of the functions that are first compiled inside the block. `torch.compiler.reset` drops all.

    Inside, a function may have many graphs, since one that is compiled for static shapes needs a graph for each shape.
    """
    config, frames = resolve_name("torch._dynamo.config"), torch._C._dynamo.eval_frame
    seen = resolve_name("torch._dynamo.convert_frame:input_codes").seen
    earlier = {id(code): code for each in seen if (code := each()) and frames._debug_get_cache_entry_list(code)}
    try:
        with config.patch(recompile_limit=config.accumulated_recompile_limit):
            yield
    finally:
        for each in list(seen):
            if (code := each()) and id(code) not in earlier:
                frames.reset_code(code)


@contextmanager
def scheduling_only(instead: Callable[..., Callable[..., Any]], sm_count: int) -> Iterator[None]:
    """Inside the block Inductor schedules a CPU graph as for a GPU with so many SMs, and generates no code.

    `instead(graph_module, scheduled_nodes)` gives the function that runs the graph.
    """

    def schedule(lowering: Any) -> Any:
        lowering._update_scheduler()
        lowering.cache_key = lowering.cache_path = ""
        return SimpleNamespace(call=instead(lowering.module, lowering.scheduler.nodes))

    properties = resolve_name("torch._inductor.runtime.hints:DeviceProperties")
    device = properties("cpu", 0, sm_count, 90, max_threads_per_multi_processor=2048, warp_size=32)
    with (
        mock.patch("torch._inductor.graph.GraphLowering.compile_to_module", schedule),
        mock.patch("torch._inductor.graph.SUPPORTED_MKLDNN_DEVICES", ()),  # which would force channels-last
        mock.patch.object(properties, "create", lambda _: device),  # by which long reductions are split
    ):
        yield
