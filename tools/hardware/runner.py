"""Runs the steps, each in a process of its own. This process never touches the GPU."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from cute_kernels.architectures import ARCHITECTURES
from cute_kernels.registry import Registry

from ..measuring.results import FAILED_STATUS, OUT_OF_TIME_STATUS, SECTIONS, BadInput, Row, read_results
from . import ledger, watchdog
from .ledger import SMOKE, broken_features
from .processes import GRACE_SECONDS, Ending, run_logged
from .record import BLOCKED, FAILED, PASSED, SKIPPED, UNFINISHED, Record
from .schedule import turns
from .steps import REHEARSED_QUOTA, SANITIZER, TUNING_CANDIDATES, WINDING_UP_SECONDS, Step, Tests, Timings, environment

_NAMED_FAILURES = 8
# Matches single findings as well as the summary, which a process that is cut short never prints.
_SANITIZER_FINDING = re.compile(r"={9} (Invalid .*|ERROR SUMMARY: [1-9].*)")
_HIDDEN = ("cutlass", "typer", "hypothesis")  # in a rehearsal, since a GPU host need not have them
_PROBE = """
import json, torch
gpu = torch.cuda.get_device_properties(0)
print(json.dumps([gpu.name, [gpu.major, gpu.minor], gpu.multi_processor_count]))
"""


def local_gpu_name(manifest: Row) -> str:
    """Also checks that it is the GPU that was prepared for. With no GPU, the tests would quietly be simulated."""
    probe = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True)
    if probe.returncode:
        reason = probe.stderr.strip().rpartition("\n")[2]
        raise BadInput(f"torch finds no GPU here ({reason}); --rehearse runs the steps in the simulator")
    name, capability, sm_count = json.loads(probe.stdout.splitlines()[-1])
    if tuple(capability) not in ARCHITECTURES[manifest["arch"]].sm_counts or sm_count != manifest["sm_count"]:
        raise BadInput(
            f"the kernels are for {manifest['arch']} with {manifest['sm_count']} SMs, and this {name} has compute "
            f"capability {capability[0]}.{capability[1]} and {sm_count}; prepare again with --arch and --sm-count"
        )
    return name


@dataclass
class Runner:
    manifest: Row
    record: Record
    scratch: Path  # holds the unpacked registry
    deadline: float

    @property
    def rehearsal(self) -> bool:
        return self.record.data["rehearsal"]

    def run(self, steps: Sequence[Step], again: bool) -> None:
        """Passes over the steps that have finished, unless `again`."""
        registry = Registry(self.scratch / "registry")
        self.record.restore_tunings(registry)
        for step in steps if again else ():
            self.record.forget(step.name)
        for step, limit in turns(steps, self._spent, lambda: self.deadline - time.monotonic() - GRACE_SECONDS):
            if step.name != SMOKE and "launch" in broken_features(self.record.tests):
                print("No kernel can be launched, so nothing else is tried.")
                return
            started = time.monotonic()
            end = self.deadline if self.rehearsal else started + limit  # the simulator takes as long as it needs
            print(f"{step.name}: ", end="", flush=True)
            outcome, detail, output = self._test(step, end) if isinstance(step, Tests) else self._time(step, end, again)
            self.record.put(step.name, outcome, time.monotonic() - started, detail)
            self.record.save_tunings(registry)
            print(f"{outcome} after {time.monotonic() - started:.0f} s; {detail}", flush=True)
            if outcome == FAILED:
                print(output[-1500:], flush=True)

    def _spent(self, step: Step) -> float | None:
        row = self.record.row(step.name)
        finished = row and row["outcome"] != UNFINISHED
        return None if finished else row.get("seconds", 0)

    def _test(self, step: Tests, end: float) -> tuple[str, str, str]:
        """Starts pytest again and again, for as long as each process settles a test and leaves others."""
        workers = 0 if self.rehearsal else min(step.workers, os.cpu_count() or 1)
        command, variables = step.command(workers, ["-p", watchdog.__name__]), self._environment()
        variables |= {watchdog.STEP: step.name} | ({} if self.rehearsal else {watchdog.PATIENCE: str(step.patience)})
        if step.sanitized and not self.rehearsal:
            if not shutil.which(SANITIZER[0]):
                return SKIPPED, f"{SANITIZER[0]} is not on the PATH", ""
            command = [*SANITIZER, *command]
            variables["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # or it sees one large allocation
        kept, printed = self.record.ledger(step.name), ""
        kept.forget(ledger.RUNNING)  # when an earlier process was cut short
        while True:
            before = kept.states()
            status, output = self._run(command, variables, end)
            printed += output
            if step.sanitized and "Device not supported" in output:
                kept.forget()
                return SKIPPED, "compute-sanitizer does not support this device", ""
            kept.note(ledger.FAILED, *_SANITIZER_FINDING.findall(output)[:1])
            if status is None:
                return UNFINISHED, _tally(kept), printed
            kept.note(ledger.FAILED, *kept.tests(ledger.RUNNING))  # it took its process with it
            if kept.states() == before or not kept.tests(*ledger.OPEN):
                break
        if status == 0:
            kept.forget(ledger.WAITING)  # these were renamed or removed since an earlier command
        counts = kept.counts()
        if status and not counts[ledger.FAILED]:
            return FAILED, f"exit status {status}; {_tally(kept)}", printed
        if counts[ledger.FAILED] or kept.tests(*ledger.OPEN):
            return FAILED, _tally(kept), printed
        return BLOCKED if counts[ledger.BLOCKED] else PASSED if counts[ledger.PASSED] else SKIPPED, _tally(kept), ""

    def _time(self, step: Timings, end: float, again: bool) -> tuple[str, str, str]:
        """The benchmark goes on after a measurement that killed it, so it is simply started again."""
        retry = again
        while True:
            before = self._measured()
            command = self._benchmark(step, end - time.monotonic() - WINDING_UP_SECONDS, again) + ["--retry"] * retry
            status, output = self._run(command, self._environment(), end)
            if status in (0, FAILED_STATUS):
                return FAILED if status else PASSED, self._progress(), output
            if status in (None, OUT_OF_TIME_STATUS) or end - time.monotonic() < step.least_seconds:
                return UNFINISHED, self._progress(), output
            if self._measured() == before and not retry:
                return FAILED, f"the benchmark ended with status {status} and tried nothing; {self._progress()}", output
            retry = False

    def _run(self, command: Sequence[str], variables: Mapping[str, str], end: float) -> Ending:
        return run_logged(command, variables, None if math.isinf(end) else end - time.monotonic(), self.record.log)

    def _benchmark(self, step: Timings, budget: float, again: bool) -> list[str]:
        record, quota = self.record, self.manifest["quota"] if step.by_quota else None
        options = {
            "--variants": step.variants,
            "--tune": TUNING_CANDIDATES,
            "--quota": REHEARSED_QUOTA if self.rehearsal else quota,
            "--budget": f"{budget:.0f}",
            "--results": record.benchmark(record.gpu),
            "--commit": record.data["commit"],
            "--rehearse": self.manifest["arch"] if self.rehearsal else None,
        }
        words = [f"{name}={value}" for name, value in options.items() if value is not None]
        if step.slot and not again:  # a first run has no time to measure anything on two GPUs
            words += [f"--after={path}" for path in map(record.benchmark, record.data["gpus"][:-1]) if path.exists()]
        return [sys.executable, "tools/benchmark.py", *self.manifest["workloads"], "--brief", *words]

    def _measured(self) -> dict[str, int]:
        path = self.record.benchmark(self.record.gpu)
        return {section: len(read_results(path)[section]) if path.exists() else 0 for section in SECTIONS[::-1]}

    def _progress(self) -> str:
        return "on this GPU, " + ", ".join(f"{count} {section}" for section, count in self._measured().items())

    def _environment(self) -> dict[str, str]:
        if self.rehearsal:
            # A stub package would not do: the DSL's .pth file puts the real one ahead of PYTHONPATH.
            hiding = f"import sys; sys.modules.update({dict.fromkeys(_HIDDEN)})\n"
            (self.scratch / "sitecustomize.py").write_text(hiding)
        first = [self.scratch] * self.rehearsal
        variables = environment(self.scratch / "registry", jit=False, gpu=not self.rehearsal, first_on_path=first)
        return variables | {ledger.VARIABLE: str(self.record.tests)}


def _tally(kept: ledger.Ledger) -> str:
    """Always says how many tests never ran, and names the first failures."""
    if not kept.states():
        return "no test was collected"
    counts = ", ".join(f"{count} {name}" for name, count in kept.counts().items() if count or name == ledger.NEVER_RAN)
    failed = [test.rpartition("::")[2] for test in kept.tests(ledger.FAILED)]
    return counts + (f"; failed: {', '.join(failed[:_NAMED_FAILURES])}" if failed else "")
