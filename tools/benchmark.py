"""Times the layers of workloads, and whole models, beside torch at its best. docs/benchmarks.md has the method.

Exit status: 0 if all was measured, 2 for bad input, 3 if the budget ran out first, 4 if a measurement failed.
"""

import argparse
import importlib.util
import math
import sys
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from cute_kernels.architectures import ARCHITECTURES, DEFAULT_ARCHITECTURE
from cute_kernels.errors import UnsupportedProblem
from cute_kernels.workloads import WorkloadError
from tools.measuring import report
from tools.measuring.bench import Bench, open_bench
from tools.measuring.results import (
    CHECKOUT,
    FAILED_STATUS,
    OUT_OF_TIME_STATUS,
    PUBLISHED,
    SECTIONS,
    BadInput,
    Results,
    Row,
    current_commit,
    file_name,
    read_results,
)
from tools.measuring.session import ALL_VARIANTS, by_quota, jobs_for, work_through


def parser() -> argparse.ArgumentParser:
    created = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    option = created.add_argument
    option("workloads", nargs="*", metavar="WORKLOAD", help="a built-in name or a file; default: all the built-in ones")
    option("--variants", default=",".join(ALL_VARIANTS), metavar="V,..", help="default: %(default)s")
    option("--tune", type=int, default=1, metavar="N", help="first tune bare and fused layers over N candidates")
    option("--limit", type=int, metavar="N", help="only the N most valuable measurements")
    option("--quota", type=int, metavar="N", help="only N layers of each variant, from as many workloads as may be")
    option("--after", type=Path, action="append", default=[], metavar="FILE", help="leave out what it has measured")
    option("--budget", type=float, default=math.inf, metavar="SECONDS", help="start no measurement after this long")
    option("--results", type=Path, metavar="FILE", help="default: docs/results/<gpu>.json")
    option("--restart", action="store_true", help="replace the file; by default its measurements are not repeated")
    option("--retry", action="store_true", help="repeat the measurements that failed")
    option("--commit", help="of this code, for a copy that is not a git repository")
    option("--report", type=Path, metavar="FILE", help="only print and draw this file; takes no GPU")
    option("--brief", action="store_true", help="print the summary without each layer's row")
    option(
        "--rehearse",
        nargs="?",
        const=DEFAULT_ARCHITECTURE,
        choices=ARCHITECTURES,
        help="try this script on tiny layers in the simulator; no time is real",
    )
    return created


def main(arguments: list[str] | None = None) -> int:
    started, options = time.monotonic(), parser().parse_args(arguments)
    try:
        if options.report:
            show(read_results(options.report), options.report, options.brief)
            return 0
        if not (options.rehearse or torch.cuda.is_available()):
            raise BadInput("torch finds no GPU here; --rehearse tries the script without one")
        with open_bench(options.rehearse) as bench:
            return measure(bench, options, started + options.budget)
    except (BadInput, WorkloadError, UnsupportedProblem, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


def measure(bench: Bench, options: argparse.Namespace, deadline: float) -> int:
    variants = list(dict.fromkeys(name.strip().lower() for name in options.variants.split(",")))
    if unknown := [name for name in variants if name not in ALL_VARIANTS]:
        raise BadInput(f"unknown variant {unknown[0]!r}; choose from {', '.join(ALL_VARIANTS)}")
    if any(count is not None and count < 1 for count in (options.tune, options.limit, options.quota)):
        raise BadInput("--tune, --limit and --quota must be at least 1")
    elsewhere = {row["key"] for data in map(read_results, options.after) for part in SECTIONS for row in data[part]}
    jobs = jobs_for(options.workloads, variants, bench.gpu, options.tune, small=bench.rehearsal)

    name = bench.timer.clock.device_name
    default = CHECKOUT / "build" / "rehearsal.json" if bench.rehearsal else PUBLISHED / file_name(name)
    header = {"gpu": name, "commit": options.commit or current_commit() or "unknown", "rehearsal": bench.rehearsal}
    versions = {"torch": torch.__version__, "cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
    target = {"arch": bench.gpu.arch.name, "sm_count": bench.gpu.sm_count}
    results = Results(options.results or default, header | target | versions, options.restart)
    planned = results.data["planned"]
    for variant, count in Counter(job.variant for job in jobs).items():
        planned[variant] = max(count, planned.get(variant, 0))
    results.save()

    jobs = by_quota(jobs, options.quota) if options.quota else jobs
    jobs = [job for job in jobs[: options.limit] if job.fields["key"] not in elsewhere]
    waiting = [job for job in jobs if not results.holds(job.fields["key"], failures_count=not options.retry)]
    finished = work_through(waiting, bench, results, deadline)
    show(results.data, results.path, options.brief)
    if not finished:
        print("The budget ran out. The same command goes on from here.")
        return OUT_OF_TIME_STATUS
    return 0 if all(results.holds(job.fields["key"], failures_count=False) for job in jobs) else FAILED_STATUS


def show(data: Row, path: Path, brief: bool) -> None:
    report.print_report(data, every_row=not brief)
    print(f"Results: {path}")
    if not importlib.util.find_spec("matplotlib"):
        print("A chart needs matplotlib.")
    elif data["layers"] or data["models"]:
        report.draw_chart(data, path.with_suffix(".png"))
        print(f"Chart: {path.with_suffix('.png')}")


if __name__ == "__main__":
    sys.exit(main())
