"""How one layer is converted: a few methods in its `__dict__` take precedence over those of its class.

`forward` redirects the layer's calls. The other two give each copy of the layer its own overrides, since a copy that
shared them would compute with the original's weights.
"""

import copyreg
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import nn

from ..torch_private import REPLICATE, constant_to_dynamo, is_exporting, never_a_graph
from .redirection import Redirection, Settings


class Overrides:
    """The overrides of one module, each a bound method of this object.

    Dynamo guards on their code, so identical layers share a graph. The module is held weakly, so that its weights are
    freed with its last reference.
    """

    # Each overridden method of the module, and the method here that takes its place.
    METHODS: ClassVar = {"forward": "forward", "__reduce_ex__": "reduce", REPLICATE: "replicate"}

    def __init__(self, settings: Settings | None) -> None:
        self.settings = settings  # None once removed, since another library's wrapper may still call `forward`
        self._shadowed: dict[str, Callable[..., Any]] = {}  # what the module's `__dict__` held under those names

    @staticmethod
    def of(module: nn.Module) -> "Overrides | None":
        """The module's overrides, or None. It finds them by `__reduce_ex__`, since other libraries wrap `forward`."""
        found = getattr(vars(module).get("__reduce_ex__"), "__self__", None)
        return found if isinstance(found, Overrides) and found.module is module else None

    def attach(self, module: nn.Module) -> None:
        self._bind(module)
        for name, own in self.METHODS.items():
            if name in vars(module):
                self._shadowed[name] = vars(module)[name]
            vars(module)[name] = getattr(self, own)

    def remove(self) -> None:
        self.settings = None
        attributes = vars(self.module)
        for name in self._names_in(attributes):
            del attributes[name]
            if name in self._shadowed:
                attributes[name] = self._shadowed[name]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.settings is None:
            return self.original("forward", *args, **kwargs)
        if torch.compiler.is_compiling():  # a compiler sees the plain layer, and decides for itself
            _warn_if_exporting()
            return self.original("forward", *args, **kwargs)
        with Redirection(self.settings):
            return self.original("forward", *args, **kwargs)

    def reduce(self, protocol: int) -> Any:
        """For `copy` and `pickle`. It describes a new converted module, with this one's state less the overrides."""
        reduced = self.original("__reduce_ex__", protocol)
        is_usual = reduced[0] is copyreg.__newobj__ and isinstance(reduced[2], dict)  # type: ignore[attr-defined]
        if not is_usual or self._is_wrapped():
            return reduced
        overridden = self._names_in(reduced[2])
        state = {name: value for name, value in reduced[2].items() if name not in overridden}
        return (blank_module, (type(self.module), Overrides, self.settings), state, *reduced[3:])

    def replicate(self) -> nn.Module:
        """For `nn.DataParallel`, whose replicas start as shallow copies."""
        replica = self.original(REPLICATE)
        if not self._is_wrapped():
            for name in self.METHODS:
                del vars(replica)[name]
            Overrides(self.settings).attach(replica)
        return replica

    @property
    @never_a_graph
    def module(self) -> nn.Module:
        module = self._module()
        if module is None:  # a method was kept and its module was not, as in `convert(layer).forward(x)`
            module = object.__new__(self._class)
            module.__dict__ = self._attributes
        return module

    @never_a_graph
    def original(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Calls what the module had under this name. Its class may have changed since, as a lazy layer's does."""
        if name in self._shadowed:
            return self._shadowed[name](*args, **kwargs)
        module = self.module
        return getattr(type(module), name)(module, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {"settings": self.settings, "shadowed": self._shadowed, "module": self.module}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.settings, self._shadowed = state["settings"], state["shadowed"]
        self._bind(state["module"])

    def _bind(self, module: nn.Module) -> None:
        self._class, self._attributes = type(module), vars(module)
        self._module = weakref.ref(module, partial(_break_cycle, weakref.ref(self)))

    def _names_in(self, attributes: dict[str, Any]) -> list[str]:
        """The names under which these attributes hold this object's methods."""
        return [name for name in self.METHODS if getattr(attributes.get(name), "__self__", None) is self]

    def _is_wrapped(self) -> bool:
        """Whether another library wraps an overridden method.

        Shallow copies then share this module, as in plain torch.
        """
        return bool(self._shadowed) or len(self._names_in(vars(self.module))) < len(self.METHODS)


def blank_module(module_class: type[nn.Module], kind: type[Overrides], settings: Any) -> nn.Module:
    """A converted module that has no state yet. Pickles name this function."""
    module = module_class.__new__(module_class)
    kind(settings).attach(module)
    return module


def _break_cycle(reference: "weakref.ref[Overrides]", _: object) -> None:
    """Removes a dead module's overrides. They and its attributes form a cycle, which would keep the weights alive."""
    if (overrides := reference()) is not None:
        for name in overrides._names_in(overrides._attributes):
            del overrides._attributes[name]


@constant_to_dynamo
def _warn_if_exporting() -> None:
    if is_exporting():
        warnings.warn(
            "torch.export records a converted model's layers as torch's own; "
            "pass the program to cute_kernels.fuse to run it on these kernels",
            stacklevel=1,
        )
