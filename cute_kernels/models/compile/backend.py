"""`torch.compile(model, backend="cute_kernels")`: Inductor, with our pass on its forward and backward graphs."""

import copy
import functools
import inspect
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, GraphModule
from torch.fx.node import map_aggregate

from ...architectures import Gpu
from ...errors import UnsupportedProblem
from ...ops.observers import is_observed
from ...ops.support import DISGUISE, META, gpu_for, warn_if_unsupported
from ...registry import Registry, loaded
from ...registry.build import compile_missing
from ...registry.files import checksum, matching
from ...torch_private import (
    CustomGraphPass,
    FakeTensor,
    autograd_config,
    compile_fx,
    compile_fx_inner,
    get_hash_for_files,
    inductor_config,
    list_mode_options,
    lowerings,
    make_boxed_func,
    real_tensors,
    reorder_for_locality,
    select_decomp_table,
    tree_leaves,
)
from ...tuning.on_demand import unrecorded_findings
from ..layers import precision_switches
from ..recording import for_each_recorded_gpu
from .choose.selection import Options
from .graph.builder import Builder
from .graph.tasks import tasks_in
from .graph_pass import fuse_graph, log
from .prepare.decompositions import after_the_pass, before_the_pass
from .prepare.masks import recompute_masks
from .prepare.spellings import widen_in_each_reader
from .rewrite.batching import batch_parameter_copies, batch_small_results
from .rewrite.concatenation import write_into_concatenations


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    inner: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """The backend. The options `report`, `strict`, `tune` and `fold_upsample` are ours; the rest are Inductor's.

    `estimate` gives `inner`, which takes the place of Inductor's compiler of one graph.
    """
    patches = {name.replace("-", "_"): value for name, value in (options or {}).items()}
    ours = {name: patches.pop(name) for name in ("report", "strict", "tune", "fold_upsample") if name in patches}
    if mode is not None:
        patches = list_mode_options(mode) | patches
    patches = {"shape_padding": False} | patches  # Inductor would pad matrix products for cuBLAS
    with inductor_config.patch(patches):
        # No host scalars under CUDA graphs: a replay would use the numbers that the launch was captured with.
        chosen = Options(**ours, scalars=not inductor_config.triton.cudagraphs)
        devices = {each.device for each in inputs if isinstance(each, torch.Tensor)}
        joining = _JoiningPass(inductor_config.post_grad_custom_post_pass)
        masking = _MaskingPass(inductor_config.joint_custom_post_pass)
        fusion = _FusionPass(chosen, devices, joining, inner or compile_fx_inner)
    for device in devices:
        warn_if_unsupported(device)
    if _is_on_meta(inputs) and not inner:  # only shapes are wanted, as by `record`
        return interpreted(module, inputs, chosen, patches)
    patches |= {
        "joint_custom_post_pass": masking,
        "post_grad_custom_pre_pass": fusion,
        "post_grad_custom_post_pass": joining,
        "reorder_for_locality": False,
    }
    table = before_the_pass(select_decomp_table())
    # An op such as `clamp` fixes the value of a changing float, and AOTAutograd's cache would reuse that for others.
    with autograd_config.patch({"enable_autograd_cache": False} if _has_changing_floats(module) else {}):
        return compile_fx(module, list(inputs), fusion.compile, patches, table)


def _has_changing_floats(module: GraphModule) -> bool:
    nodes = (node for part in module.modules() if isinstance(part, GraphModule) for node in part.graph.nodes)
    return any(isinstance(node.meta.get("example_value"), torch.SymFloat) for node in nodes)


def interpreted(
    module: GraphModule, inputs: Sequence[Any], options: Options, patches: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Fuses as the backend does, but runs the remaining ops eagerly, so that no code is generated."""

    def fuse(graphs: GraphModule, *_: Any, is_backward: bool = False, is_inference: bool = False, **__: Any) -> Any:
        chosen = options.in_graph(is_inference)
        if not _is_on_meta(inputs):
            return make_boxed_func(_fused(graphs, chosen, is_backward))
        versions = {gpu_for(META): _fused(_copy_of(graphs), chosen, is_backward)}

        def run(gpu: Gpu, args: Sequence[Any]) -> Any:
            if gpu not in versions:
                versions[gpu] = _fused(_copy_of(graphs), replace(chosen, report=None, strict=False), is_backward)
            return versions[gpu](*args)

        return make_boxed_func(lambda *args: for_each_recorded_gpu(functools.partial(run, args=args)))

    patches = {"shape_padding": False} | (patches or {})
    with inductor_config.patch(patches):
        patches |= disguising_joint_passes()
    patches["joint_custom_post_pass"] = _MaskingPass(patches["joint_custom_post_pass"])
    with autograd_config.patch(enable_autograd_cache=False):
        table = before_the_pass(select_decomp_table())
        return compile_fx(module, list(inputs), fuse, patches, table)


def disguising_joint_passes() -> dict[str, Any]:
    """Inductor's passes skip meta tensors, or drop all the work on them. These settings show them another device."""
    return {
        "joint_custom_pre_pass": Relabelling(inductor_config.joint_custom_pre_pass, META, DISGUISE),
        "joint_custom_post_pass": Relabelling(inductor_config.joint_custom_post_pass, DISGUISE, META),
    }


def _copy_of(graphs: GraphModule) -> GraphModule:
    with real_tensors():  # a graph's constants are real, and cannot be copied in the compiler's fake mode
        return copy.deepcopy(graphs)


def _fused(graphs: GraphModule, options: Options, is_backward: bool) -> GraphModule:
    for part in graphs.modules():
        if isinstance(part, GraphModule):
            fuse_graph(Builder(part.graph, inductor=False), options, is_backward)
            part.recompile()
    return graphs


def _is_on_meta(inputs: Sequence[Any]) -> bool:
    return any(isinstance(each, torch.Tensor) and each.is_meta for each in inputs)


class _Hook(CustomGraphPass):
    """An Inductor custom pass that replaces the user's own in its slot, and runs those first."""

    def __init__(self, given: Any) -> None:
        self._earlier: list[Any] = list(given) if isinstance(given, list | tuple) else [given] if given else []
        self.is_inference = False

    def __call__(self, graph: Graph) -> None:
        for each in self._earlier:
            told = "is_inference" in inspect.signature(each).parameters
            each(graph, **({"is_inference": self.is_inference} if told else {}))

    def uuid(self) -> Any:
        earlier = [each.uuid() if hasattr(each, "uuid") else None for each in self._earlier]
        return repr((_source_digest(), earlier)) if all(earlier) else None


class Relabelling(_Hook):
    """Moves a graph's fake tensors, and the ops that make them, from one device to another."""

    def __init__(self, given: Any, old: torch.device, new: torch.device) -> None:
        super().__init__(given)
        self._old, self._new = old, new

    def __call__(self, graph: Graph) -> None:
        super().__call__(graph)
        for node in graph.nodes:
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), self._moved)
            for value in tree_leaves(node.meta.get("val")):
                if isinstance(value, FakeTensor):
                    value.fake_device = self._moved(value.fake_device)

    def _moved(self, value: Any) -> Any:
        return self._new if isinstance(value, torch.device) and value == self._old else value


class _MaskingPass(_Hook):
    """Runs on the joint graph, before AOTAutograd decides what the forward pass saves."""

    def __call__(self, graph: Graph) -> None:
        super().__call__(graph)
        recompute_masks(graph)


class _JoiningPass(_Hook):
    """Batches small results and writes into concatenations. It mutates, so it follows Inductor's functional passes."""

    def __call__(self, graph: Graph) -> None:
        super().__call__(graph)
        builder = Builder(graph, inductor=True)
        batch_small_results(builder)
        write_into_concatenations(builder)


class _FusionPass(_Hook):
    def __init__(
        self, options: Options, devices: set[torch.device], joining: _JoiningPass, inner: Callable[..., Any]
    ) -> None:
        super().__init__(inductor_config.post_grad_custom_pre_pass)
        self._options, self._devices, self._joining, self._inner = options, devices, joining, inner
        self._reorder = inductor_config.reorder_for_locality  # deferred, so matching sees the model's order
        self._is_backward = False

    def compile(self, *args: Any, **kwargs: Any) -> Any:
        """Wraps Inductor's compiler of one graph, to learn whether that is an inference or a backward graph."""
        self.is_inference = self._joining.is_inference = kwargs.get("is_inference", False)
        self._is_backward = kwargs.get("is_backward", False)
        kwargs.pop("get_decomp_fn", None)  # a cache key cannot hold our table, and the pass has applied it
        return self._inner(*args, **kwargs)

    def __call__(self, graph: Graph) -> None:
        super().__call__(graph)
        decomposing = functools.partial(after_the_pass, table=select_decomp_table(), lowerings=lowerings)
        finishing: list[Callable[[Builder], None]] = [batch_parameter_copies, decomposing]
        if self._is_backward:
            finishing.append(widen_in_each_reader)
        options = self._options.in_graph(self.is_inference)
        fuse_graph(Builder(graph, inductor=True), options, self._is_backward, finishing)
        if self._inner is compile_fx_inner:  # any other only looks at the graph, and will not run it
            _compile_kernels(graph)
        if self.is_inference and self._reorder:
            reorder_for_locality(graph)

    def uuid(self) -> Any:
        """The pass's part of Inductor's cache key. None turns caching off, where the pass itself must run."""
        options, earlier = self._options, super().uuid()
        if options.report is not None or options.tune or log.isEnabledFor(logging.DEBUG) or not earlier:
            return None
        gpus = sorted(map(_description, self._devices))
        settings = (options.strict, options.scalars, options.fold_upsample, self._reorder, precision_switches())
        return repr((earlier, settings, gpus, is_observed(), _registry_state()))


def _compile_kernels(graph: Graph) -> None:
    found = list(tasks_in(graph))
    for device in {each.device for each in found}:
        with suppress(UnsupportedProblem):  # the model itself calls our functions there, and they will say so
            compile_missing(Registry.default(), (each.task for each in found if each.device == device), gpu_for(device))


@functools.cache
def _source_digest() -> bytes:
    """A hash of the whole package, since the planner and the epilogue's tables affect the pass too."""
    return get_hash_for_files(tuple(sorted(map(str, Path(__file__).parents[2].rglob("*.py")))))


def _description(device: torch.device) -> str:
    try:
        return repr(gpu_for(device))
    except UnsupportedProblem as error:
        return str(error)


def _registry_state() -> list[Any]:
    """The registry's part of the cache key: tuning results, and which kernels exist if none can be compiled.

    It does not depend on the registry's path, so a copy has the same state.
    """
    root = Registry.default().path
    measured = [checksum(path.read_bytes()) for path in matching(root, "tuned/*.json") if os.access(path, os.R_OK)]
    if Registry.default().can_compile():
        return [measured, unrecorded_findings()]
    # These files are named after their contents. The size tells a damaged one from its repair.
    built = (path for pattern in ("requests/*.json", "kernels/*/*/*") for path in matching(root, pattern))
    sizes = [(os.path.relpath(path, root), path.stat().st_size) for path in built]
    return [measured, unrecorded_findings(), sizes, loaded.names()]
