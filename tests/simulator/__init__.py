"""An interpreter of PTX that stands in for the CUDA driver in tests. docs/verification.md says what it checks."""

from .driver import SimulatedGpu, simulated_gpu
from .errors import (
    AccumulatorInFlight,
    Deadlock,
    IllegalOperation,
    InvalidLaunch,
    Misaligned,
    MissingGridWait,
    MissingProxyFence,
    MissingThreadSyncFence,
    OutOfBounds,
    OverwrittenInUse,
    PrematureExit,
    ReadBeforeWait,
    RegisterBudget,
    SharedMemoryRace,
    SimulationError,
    TensorMemoryLeak,
    TensorMemoryRace,
    UnsupportedInstruction,
)
from .launch import LaunchRecord

__all__ = [
    "AccumulatorInFlight",
    "Deadlock",
    "IllegalOperation",
    "InvalidLaunch",
    "LaunchRecord",
    "Misaligned",
    "MissingGridWait",
    "MissingProxyFence",
    "MissingThreadSyncFence",
    "OutOfBounds",
    "OverwrittenInUse",
    "PrematureExit",
    "ReadBeforeWait",
    "RegisterBudget",
    "SharedMemoryRace",
    "SimulatedGpu",
    "SimulationError",
    "TensorMemoryLeak",
    "TensorMemoryRace",
    "UnsupportedInstruction",
    "simulated_gpu",
]
