"""One step of a private copy of the user's model: its forward pass, and in training its backward pass too."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..models.conversion import revert
from ..torch_private import tree_flatten, tree_leaves, tree_unflatten, uncompiled
from ..tuning.timer import Contender

Model = Callable[..., Any]  # a module, or a method of one

# Where torch has this option, our graphs do not count against the limit of recompilations of the user's own.
_ISOLATED: dict[str, Any] = dict.fromkeys({"isolate_recompiles"} & {*inspect.signature(torch.compile).parameters}, True)


class Step:
    """A copy of a model and its inputs, with each tensor made by `convert`. The originals are never run or written."""

    def __init__(
        self,
        model: Model,
        inputs: Sequence[Any],
        keywords: Mapping[str, Any],
        convert: Callable[[Tensor], Tensor] = Tensor.clone,
        autocast: torch.dtype | None = None,
    ) -> None:
        model = uncompiled(model)
        module = getattr(model, "__self__", model)
        if not isinstance(module, nn.Module):
            raise TypeError(f"the model must be an nn.Module or a method of one, not {type(model).__name__}")
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise ValueError("the model has lazy parameters with no shape yet; run it once first")
        memo = {id(each): nn.Parameter(convert(each.detach()), each.requires_grad) for each in module.parameters()}
        with _Converting(convert):
            self.model, self.module, arguments = copy.deepcopy((model, module, (tuple(inputs), dict(keywords))), memo)
        revert(self.module)  # or torch's side would run our kernels too
        self._leaves, self._structure = tree_flatten(arguments)
        self.inputs: list[Tensor] = [each for each in self._leaves if isinstance(each, Tensor)]
        learns = any(each.requires_grad for each in (*self.module.parameters(), *self.inputs))
        self.training = module.training and learns and torch.is_grad_enabled()
        self.autocast = autocast

    def __str__(self) -> str:
        kind = "training step" if self.training else "inference"
        shapes = ", ".join(" x ".join(map(str, each.shape)) for each in self.inputs[:3] if each.ndim)
        dtypes = sorted({str(each.dtype) for each in self.module.parameters()})
        precision = f"autocast to {self.autocast}" if self.autocast else " and ".join(dtypes)
        parts = type(self.module).__name__, kind, shapes, precision.replace("torch.", "")
        return ", ".join(filter(None, parts))

    def runner(self, backend: Callable[..., Any] | None = None) -> Contender:
        """Runs the step on tensors like `inputs`, and gives the floating-point results and then the weights' gradients.

        There is no optimiser: its work is the same for all, and it would give each run other weights.
        """
        forward = torch.compile(self.model, backend=backend, dynamic=False, **_ISOLATED) if backend else self.model
        incoming: list[Tensor] = []  # the results' gradients, made once so that making them is not timed

        def run(inputs: Sequence[Tensor]) -> list[Tensor]:
            args, kwargs = self.arguments(inputs)
            with torch.set_grad_enabled(self.training), _autocast(self.autocast):
                results = _floating_tensors(forward(*args, **kwargs))
            gradients = self._gradients(results, inputs, incoming) if self.training else []
            return [*(each.detach() for each in results), *gradients]

        return run

    def arguments(self, inputs: Sequence[Tensor]) -> Any:
        """The call's positional and keyword arguments, with these tensors in them."""
        given = iter(inputs)
        leaves = [next(given) if isinstance(each, Tensor) else each for each in self._leaves]
        return tree_unflatten(leaves, self._structure)

    def _gradients(self, results: list[Tensor], inputs: Sequence[Tensor], incoming: list[Tensor]) -> list[Tensor]:
        roots = [each for each in results if each.requires_grad]
        if not roots:
            raise ValueError("the model is in training mode, but returns no tensor with a gradient; call its eval()")
        roots = [each for each in roots if not each.ndim] or roots  # a scalar is the model's own loss
        incoming[:] = incoming or map(_incoming_gradient, roots)
        with _autocast(None):
            torch.autograd.backward(roots, incoming)
        # The gradients of biases and norms are computed but not returned: some nearly cancel, and are mostly rounding.
        weights = [each for each in self.module.parameters() if each.requires_grad and each.ndim > 1]
        gradients = [_zeros(each) if each.grad is None else each.grad for each in weights]
        for each in (*self.module.parameters(), *inputs):
            each.grad = None
        return gradients


def users_autocast(device_type: str) -> torch.dtype | None:
    """The type of the caller's autocast block for this kind of device, if it is enabled."""
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def _autocast(dtype: torch.dtype | None) -> torch.autocast:
    """Autocast with its cache off, so that every timed step pays for casting the weights, and not only the first."""
    return torch.autocast("cuda", dtype, enabled=dtype is not None, cache_enabled=False)


def _incoming_gradient(result: Tensor) -> Tensor:
    """The same random gradient on every call and in every type."""
    if result.is_meta:
        return torch.empty_like(result)
    if not result.ndim:
        return torch.ones_like(result)
    values = torch.randn(result.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return torch.empty_like(result).copy_(values.bfloat16().to(result.dtype))


def _zeros(weight: Tensor) -> Tensor:
    """The gradient of an unused weight. Eager mode gives none, but a compiled graph may give zeros."""
    return torch.empty_like(weight) if weight.is_meta else torch.zeros_like(weight)


def _floating_tensors(returned: Any) -> list[Tensor]:
    """The floating-point tensors in a result, even inside a plain object such as a VAE encoder's distribution."""
    leaves = (each if isinstance(each, Tensor) else getattr(each, "__dict__", None) for each in tree_leaves(returned))
    return [each for each in tree_leaves(list(leaves)) if isinstance(each, Tensor) and each.is_floating_point()]


class _Converting(TorchFunctionMode):
    """Makes `copy.deepcopy` convert each tensor that it meets, wherever a model or an input keeps it."""

    def __init__(self, convert: Callable[[Tensor], Tensor]) -> None:
        self._convert = convert

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__:
            return self._convert(args[0].detach()).requires_grad_(args[0].requires_grad)
        return function(*args, **(kwargs or {}))
