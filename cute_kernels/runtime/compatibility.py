"""Which drivers load a cubin: by minor version compatibility, those of its toolkit's major release or a later one."""

from ..specs.kernel import Binary
from .driver import CubinRefused, Driver

_FIRST_DRIVERS = {"12": 525, "13": 580}  # of each major release of CUDA


def minimum_driver(toolkit: str) -> str:
    """Such as "driver 525", for a toolkit such as "12.9"."""
    major = toolkit.partition(".")[0]
    return f"driver {_FIRST_DRIVERS[major]}" if major in _FIRST_DRIVERS else f"a driver for CUDA {major}"


def load_binary(driver: Driver, binary: Binary, shared_bytes: int) -> object:
    try:
        return driver.load(binary.symbol, binary.cubin, binary.ptx, shared_bytes)
    except CubinRefused as refusal:
        advice = _advice(binary.toolkit, refusal.driver_cuda) if binary.toolkit else ""
        raise RuntimeError(f"cannot load {binary.symbol}: {refusal}{advice}") from None


def _advice(toolkit: str, supported: tuple[int, int]) -> str:
    built = tuple(map(int, toolkit.split(".")))
    if built <= supported:
        return ""
    facts = ". It was built with CUDA {}, and this driver supports CUDA up to {}.{}. ".format(toolkit, *supported)
    if built[0] > supported[0]:
        return facts + f"It needs {minimum_driver(toolkit)} or newer."
    return facts + f"That should do, but to rule it out, update the driver to one for CUDA {toolkit}."
