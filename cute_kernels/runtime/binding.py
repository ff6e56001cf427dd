"""Binds a task to its tensors' layouts, giving launches that lack only the addresses."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from math import gcd

import torch

from ..errors import UnsupportedProblem
from ..layouts.linear import VECTOR_BYTES
from ..planning.plans import Choice, Launch, MapArgument, Placement, Plan
from ..problems.tasks import Task
from ..problems.tensor_type import TensorType, dense_strides
from ..registry.registry import Registry, is_switched_on
from ..specs.kernel import Binary, KernelSpec
from .active import active_driver
from .compatibility import load_binary
from .driver import Driver, Geometry
from .parameters import ParameterBlock


class BoundPlan:
    """A plan ready to launch. Inputs must be laid out like those given to `bind`: only their addresses are read."""

    def __init__(
        self, task: Task, plan: Plan, binaries: dict[KernelSpec, Binary], driver: Driver, device: torch.device
    ) -> None:
        self.plan = plan
        self._driver = driver
        self._device = device
        self._results = slice(len(task.inputs), len(task.inputs) + len(task.outputs))
        self._workspaces = [_allocation(workspace, False, device) for workspace in plan.workspaces]
        self._allocations = [_allocation(output, task.channels_last, device) for output in task.outputs]
        self._allocations += self._workspaces
        self._lock = threading.Lock()  # guards the parameter blocks from patching until the driver has copied them
        _, token = driver.enter(device)
        try:
            self._launches = [_prepare(launch, binaries[launch.spec], driver) for launch in plan.launches]
        finally:
            driver.leave(token)

    def __call__(
        self, inputs: Sequence[torch.Tensor], scalars: Sequence[float] = (), results: Sequence[torch.Tensor] = ()
    ) -> list[torch.Tensor]:
        """Launches the plan. It writes to `results` if given, which `bind` must then have been given too."""
        driver = self._driver
        tensors = [*inputs, *results]
        # Workspaces go back to torch's allocator on return. It reuses them only in the order of this stream.
        for allocation in self._workspaces if results else self._allocations:
            tensors.append(driver.empty(*allocation))
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        stream, token = driver.enter(self._device)
        try:
            with self._lock:
                for kernel, geometry, parameters in self._launches:
                    parameters.point_at(addresses, driver, scalars)
                    driver.launch(kernel, geometry, parameters.table, stream, tensors)
        finally:
            driver.leave(token)
        return tensors[self._results]


def bind(
    task: Task,
    inputs: Sequence[torch.Tensor],
    *,
    results: Sequence[torch.Tensor] = (),
    choice: Choice | None = None,
    registry: Registry | None = None,
) -> BoundPlan:
    """Plans `task` for these tensors' device, strides and alignment, and loads its kernels. Launches nothing."""
    tensors, wanted = (*inputs, *results), task.inputs + (task.outputs if results else ())
    given = tuple(TensorType(tuple(tensor.shape), dtype_name(tensor.dtype)) for tensor in tensors)
    if given != wanted:
        raise ValueError(f"the task takes {wanted}, not {given}")
    device = inputs[0].device
    if any(tensor.device != device for tensor in tensors):
        raise ValueError(f"inputs must be on one device, not {[str(tensor.device) for tensor in tensors]}")
    driver = active_driver()
    gpu = driver.describe(device)
    placements = tuple(_placement(tensor, task.channels_last) for tensor in tensors)
    plan, binaries = (registry or Registry.default()).resolve(task, gpu, placements, choice)
    return BoundPlan(task, plan, binaries, driver, device)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _placement(tensor: torch.Tensor, channels_last: bool) -> Placement:
    # The stride of an axis of one element is arbitrary, and must not sway the plan.
    usual = dense_strides(tensor.shape, channels_last)
    strides = tuple(own if extent > 1 else dense for extent, own, dense in zip(tensor.shape, tensor.stride(), usual))
    return Placement(strides, gcd(tensor.data_ptr(), VECTOR_BYTES))


def _allocation(
    tensor: TensorType, channels_last: bool, device: torch.device
) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype, torch.device]:
    return tensor.shape, dense_strides(tensor.shape, channels_last), getattr(torch, tensor.dtype), device


def dependent_launches() -> bool:
    """Whether a kernel may start before the one ahead of it ends. CUTE_KERNELS_PDL=0 forbids it."""
    return is_switched_on("CUTE_KERNELS_PDL")


def _check_boxes(launch: Launch) -> None:
    """Checks the tensor maps against the kernel. A wrong box would hang it, and a wrong swizzle scramble its data."""
    maps = [argument.description for argument in launch.arguments if isinstance(argument, MapArgument)]
    for description, wanted in zip(maps, launch.spec.boxes, strict=True):
        boxes = wanted if isinstance(wanted, frozenset) else [wanted]
        if not any(map(description.moves, boxes)):
            moved = " or ".join(f"{box} with a swizzle of {box.swizzle}" for box in boxes)
            raise ValueError(f"{launch.spec.name} moves {moved}, not {description}")


def _prepare(launch: Launch, binary: Binary, driver: Driver) -> tuple[object, Geometry, ParameterBlock]:
    spec = launch.spec
    parameters = ParameterBlock(binary.symbol, launch.arguments, binary.parameter_bytes)
    _check_boxes(launch)
    kernel = load_binary(driver, binary, spec.shared_bytes)
    geometry = Geometry(launch.grid, spec.threads, spec.cluster, spec.shared_bytes, dependent=dependent_launches())
    if spec.cluster > 1:
        # A cluster stays within one GPC, so some SMs may be unusable. A persistent grid must not wait for them.
        resident = driver.resident_clusters(kernel, geometry)
        if resident < 1:
            raise UnsupportedProblem(f"this GPU has no room for a cluster of {spec.cluster} CTAs of {spec.name}")
        geometry = replace(geometry, grid=min(launch.grid, resident * spec.cluster))
    return kernel, geometry, parameters
