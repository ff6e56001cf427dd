"""Works through a list of measurements within a time budget."""

import faulthandler
import time
import traceback
from collections.abc import Sequence
from typing import Any, Protocol

from cute_kernels import workloads
from cute_kernels.architectures import Gpu
from cute_kernels.registry import Registry
from cute_kernels.registry.build import Kernel

from .bench import Bench
from .layers import VARIANTS, layer_jobs, shrunk
from .models import MODELS, ModelJob
from .results import Results, Row

ALL_VARIANTS = (*VARIANTS, "model")
_DIED = "the process hung or died during this measurement"


class Job(Protocol):
    @property
    def section(self) -> str: ...

    @property
    def patience(self) -> int:
        """The seconds after which it is taken to hang."""

    @property
    def fields(self) -> Row:
        """What its row says before anything is measured: at least a unique key, the workload and the variant."""

    def kernels(self, registry: Registry, gpu: Gpu) -> list[Kernel]: ...

    def measure(self, bench: Bench) -> dict[str, Any]: ...


def jobs_for(names: Sequence[str], variants: Sequence[str], gpu: Gpu, candidates: int, small: bool) -> list[Job]:
    """Layers, the most valuable first, and then the whole models. With no names, the built-in workloads."""
    layers = {name: workloads.load(name).layers for name in names or workloads.built_in_names()}
    if small:
        layers = {name: [*map(shrunk, each)] for name, each in layers.items()}
    models = [ModelJob(name, small) for name in MODELS if name in layers and "model" in variants]
    return [*layer_jobs(layers, [variant for variant in variants if variant != "model"], gpu, candidates), *models]


def work_through(jobs: Sequence[Job], bench: Bench, results: Results, deadline: float) -> bool:
    """Starts none after the deadline, and returns whether all were tried. Raises if a fault leaves the GPU unusable."""
    for number, job in enumerate(jobs, 1):
        if time.monotonic() > deadline:
            return False
        fields, started = job.fields, time.monotonic()
        # A hung kernel takes the process with it. This entry then stays, and the next run goes on from there.
        results.put("failures", fields | {"error": _DIED})
        if not bench.rehearsal:
            faulthandler.dump_traceback_later(job.patience, exit=True, file=2)
        try:
            row = fields | job.measure(bench)
        except KeyboardInterrupt:
            results.remove(fields["key"])
            raise
        except Exception as error:
            results.put("failures", fields | {"error": f"{type(error).__name__}: {error}"[:1000]})
            traceback.print_exc(limit=-8)
            if not bench.is_usable():
                raise
            outcome = "FAILED"
        else:
            results.put(job.section, row)
            outcome = "rehearsed" if bench.rehearsal else f"{row['torch_us'] / row['ours_us']:.2f}x"
        finally:
            if not bench.rehearsal:
                faulthandler.cancel_dump_traceback_later()
        what = f"{fields['workload']} {fields['variant']} {fields.get('layer', '')}"
        print(f"{number}/{len(jobs)} {what}: {outcome} ({time.monotonic() - started:.1f} s)", flush=True)
    return True
