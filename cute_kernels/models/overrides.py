"""Methods that stand in one module's `__dict__`, over those of its class, and that follow it into its copies."""

import copyreg
import weakref
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, Self, TypeVar

from torch import nn
from torch._C._dynamo import eval_frame

Function = TypeVar("Function", bound=Callable[..., Any])


def never_a_graph(function: Function) -> Function:
    """Dynamo may inline this code, but starts no graph at it: all modules would share its limit of recompilations."""
    strategy = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


@never_a_graph
def is_inside_compile() -> bool:
    """Also between graphs, where `torch.compiler.is_compiling` is false."""
    return bool(eval_frame.get_eval_frame_callback())


class Overrides:
    """Each override is a bound method of this object. Dynamo guards on its code, so identical layers share a graph.

    The module is held weakly, so that its weights are freed with its last reference.
    """

    METHODS: tuple[tuple[str, str], ...] = ()  # the module's method, and the one here that stands for it
    active = True  # false once removed: another library's wrapper may still call an override

    def attach(self, module: nn.Module) -> None:
        self._bind(module)
        self._shadowed: dict[str, Callable[..., Any]] = {}
        for name, override in self._overrides().items():
            if name in vars(module):
                self._shadowed[name] = vars(module)[name]
            vars(module)[name] = override

    @classmethod
    def of(cls, module: nn.Module) -> Self | None:
        for name in ("__reduce_ex__", "forward"):  # a model that 0.1 pickled has only the second, and not as a method
            found = vars(module).get(name)
            found = getattr(found, "__self__", found)
            if isinstance(found, cls) and found.module is module:
                return found
        return None

    def remove(self) -> None:
        self.active = False
        attributes = vars(self.module)
        for name in self._overrides():
            if self._is_override(attributes.get(name)):
                del attributes[name]
                if name in self._shadowed:
                    attributes[name] = self._shadowed[name]

    @property
    @never_a_graph
    def module(self) -> nn.Module:
        module = self._module()
        if module is None:  # a method was kept and its module was not, as in `convert(layer).forward(x)`
            module = object.__new__(self._class)
            module.__dict__ = self._attributes
        return module

    @never_a_graph
    def original(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Calls what the module had under this name. Its class may have changed since, as a lazy layer's does."""
        if name in self._shadowed:
            return self._shadowed[name](*args, **kwargs)
        module = self.module
        return getattr(type(module), name)(module, *args, **kwargs)

    def reduce(self, protocol: int) -> Any:
        """`copy.copy` would share the overrides, and so run the original module. This gives a copy its own."""
        reduced = self.original("__reduce_ex__", protocol)
        if reduced[0] is not copyreg.__newobj__ or not self._is_alone():  # type: ignore[attr-defined]
            return reduced
        state = {name: value for name, value in reduced[2].items() if not self._is_override(value)}
        return (blank_module, (type(self.module), type(self), self._settings()), state, *reduced[3:])

    def replicate(self) -> nn.Module:
        """The same for the replicas that `nn.DataParallel` makes."""
        replica = self.original("_replicate_for_data_parallel")
        if self._is_alone():
            for name in self._overrides():
                del vars(replica)[name]
            _attach(replica, type(self), self._settings())
        return replica

    def __getstate__(self) -> dict[str, Any]:
        return {**self._settings(), "module": self.module, "_shadowed": self._shadowed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._bind(vars(self).pop("module"))

    def _bind(self, module: nn.Module) -> None:
        self._class, self._attributes = type(module), vars(module)
        self._module = weakref.ref(module, partial(_let_go, weakref.ref(self)))

    def _overrides(self) -> dict[str, Callable[..., Any]]:
        copying = ("__reduce_ex__", "reduce"), ("_replicate_for_data_parallel", "replicate")
        return {name: getattr(self, own) for name, own in (*self.METHODS, *copying)}

    def _is_override(self, value: Any) -> bool:
        return value is self or (isinstance(value, MethodType) and value.__self__ is self)

    def _is_alone(self) -> bool:
        """Whether no wrapper lies over or under the overrides. One would tie every copy to this module anyway."""
        return not self._shadowed and all(self._is_override(vars(self.module).get(name)) for name in self._overrides())

    def _settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}


def blank_module(module_class: type[nn.Module], kind: type[Overrides], settings: dict[str, Any]) -> nn.Module:
    """Pickles name this function."""
    module = module_class.__new__(module_class)
    _attach(module, kind, settings)
    return module


def _attach(module: nn.Module, kind: type[Overrides], settings: dict[str, Any]) -> None:
    overrides = object.__new__(kind)
    vars(overrides).update(settings)
    overrides.attach(module)


def _let_go(reference: "weakref.ref[Overrides]", _: object) -> None:
    """Breaks the cycle between a dead module's attributes and its overrides."""
    if (overrides := reference()) is not None:
        attributes = overrides._attributes
        for name in [name for name, value in attributes.items() if overrides._is_override(value)]:
            del attributes[name]
