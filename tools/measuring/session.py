"""Works through a list of measurements within a time budget."""

import faulthandler
import time
import traceback
from bisect import bisect_right
from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import Any, Protocol

from cute_kernels import workloads
from cute_kernels.architectures import Gpu
from cute_kernels.registry import Registry
from cute_kernels.registry.build import Kernel

from .bench import Bench
from .layers import VARIANTS, layer_jobs, shrunk
from .models import MODEL_VARIANTS, MODELS, ModelJob
from .results import Results, Row

ALL_VARIANTS = (*VARIANTS, *MODEL_VARIANTS)
_DIED = "the process hung or died during this measurement"


class Job(Protocol):
    @property
    def workload(self) -> str: ...

    @property
    def variant(self) -> str: ...

    @property
    def section(self) -> str: ...

    @property
    def patience(self) -> int:
        """The seconds after which it is taken to hang."""

    @property
    def fields(self) -> Row:
        """What its row says before anything is measured: at least a unique key, the workload and the variant."""

    def seconds(self, gpu: Gpu) -> float:
        """How long it is assumed to take."""

    def kernels(self, registry: Registry, gpu: Gpu) -> list[Kernel]: ...

    def measure(self, bench: Bench) -> dict[str, Any]: ...


def jobs_for(names: Sequence[str], variants: Sequence[str], gpu: Gpu, candidates: int, small: bool) -> list[Job]:
    """Layers, the most valuable first, and then the whole models. With no names, the built-in workloads."""
    layers = {name: workloads.load(name).layers for name in names or workloads.built_in_names()}
    if small:
        layers = {name: [*map(shrunk, each)] for name, each in layers.items()}
    models = [ModelJob(name, variant, small) for name, variant in MODELS if name in layers and variant in variants]
    return [*layer_jobs(layers, [variant for variant in variants if variant in VARIANTS], gpu, candidates), *models]


def by_quota(jobs: Sequence[Job], quota: int) -> list[Job]:
    """The best few layers of each variant, then the models.

    Variants take turns, and within one the workloads do, so that a run that is cut short has some of each.
    """
    variants = _grouped([job for job in jobs if job.section == "layers"], "variant")
    layers = _in_turns([_in_turns(_grouped(each, "workload"))[:quota] for each in variants])
    return layers + [job for job in jobs if job.section != "layers"]


def largest_quota(jobs: Sequence[Job], gpu: Gpu, seconds: float) -> int:
    """The largest quota whose measurements are expected to fit the time, and at least 1."""

    def needed(quota: int) -> float:
        return sum(job.seconds(gpu) for job in by_quota(jobs, quota))

    return max(1, bisect_right(range(1, len(jobs) + 1), seconds, key=needed))


def _grouped(jobs: Sequence[Job], field: str) -> list[list[Job]]:
    groups: dict[str, list[Job]] = {}
    for job in jobs:
        groups.setdefault(getattr(job, field), []).append(job)
    return list(groups.values())


def _in_turns(groups: Sequence[Sequence[Job]]) -> list[Job]:
    return [job for job in chain(*zip_longest(*groups)) if job]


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
            results.put(job.section, row | {"took_s": round(time.monotonic() - started, 1)})
            outcome = "rehearsed" if bench.rehearsal else f"{row['torch_us'] / row['ours_us']:.2f}x"
        finally:
            if not bench.rehearsal:
                faulthandler.cancel_dump_traceback_later()
        what = f"{job.workload} {job.variant} {fields.get('layer', '')}"
        print(f"{number}/{len(jobs)} {what}: {outcome} ({time.monotonic() - started:.1f} s)", flush=True)
    return True
