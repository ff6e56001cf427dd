"""`cute-kernels list`, `verify` and `prune`."""

import os
import shutil
from collections import Counter
from pathlib import Path

import typer

from ..registry import Registry, advice, files
from ..registry.entries import Entry
from ..registry.files import State
from .output import BadInput, console, counted, say, table, writing_to
from .selection import RegistryPath, open_registry


def list_entries(registry_path: RegistryPath = None) -> None:
    """List a registry's kernels."""
    registry = open_registry(registry_path)
    entries = list(registry.entries)
    if entries:
        shown = table("kernel", "arch", "state", "KiB", numeric=["KiB"])
        for entry in entries:
            shown.add_row(entry.name, entry.arch, entry.state, str(entry.nbytes >> 10))
        console().print(shown)
    _summarise(registry, entries)


def verify(registry_path: RegistryPath = None) -> None:
    """Check every kernel and record against its checksums. Stale ones are sound, and pass."""
    registry = _existing(registry_path)
    entries = list(registry.entries)
    records = registry.unusable_records()
    faults = [(entry.path, entry.state, entry.detail) for entry in entries]
    faults += [(path, found.state, str(found)) for path, found in records.items()]
    faults = [fault for fault in faults if fault[1] not in (State.OK, State.STALE)]
    for path, _, detail in faults:
        say(f"{path.relative_to(registry.path)} is {detail}")
    _summarise(registry, entries)
    if any(fault.state is State.DAMAGED for fault in records.values()):
        say("A damaged record is ignored. Precompile or tune its workload again to replace it, or delete the file.")
    if faults:
        raise typer.Exit(1)


def prune(registry_path: RegistryPath = None) -> None:
    """Remove stale and damaged kernels. Records, tuned choices and entries in a newer format stay."""
    registry = open_registry(registry_path)
    entries = list(registry.entries)
    unwanted = [entry for entry in entries if entry.state in (State.STALE, State.DAMAGED)]
    freed = sum(entry.nbytes for entry in unwanted)
    with writing_to(registry):
        for folder in files.abandoned(registry.path):
            shutil.rmtree(folder)
        for entry in unwanted:
            registry.entries.remove(entry.path)
    say(f"Removed {counted(len(unwanted), 'entry', 'entries')}, {freed / 2**20:.1f} MiB.")
    _summarise(registry, [entry for entry in entries if entry not in unwanted])


def _existing(path: Path | None) -> Registry:
    registry = open_registry(path)
    if not os.path.isdir(registry.path):
        raise BadInput(f"there is no registry at {registry.path}")
    return registry


def _summarise(registry: Registry, entries: list[Entry]) -> None:
    states = Counter(entry.state for entry in entries)
    by_state = f" ({', '.join(f'{count} {state}' for state, count in states.items())})" if states else ""
    say(
        f"{registry.path}: {counted(len(entries), 'kernel')}{by_state}, "
        f"{sum(entry.nbytes for entry in entries) / 2**20:.1f} MiB; "
        f"{counted(len(list(registry.requests)), 'recorded task')}, {len(list(registry.tunings))} tuned."
    )
    if states[State.STALE] or states[State.DAMAGED]:
        say(f"To rebuild: {advice.refresh_command(registry.path)}")
    if states[State.NEWER]:
        say("Entries in a newer format were written by a later cute-kernels, and are left alone.")
