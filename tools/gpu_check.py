"""Checks and times the kernels on a GPU host that has no compiler. docs/benchmarks.md describes the steps.

Exit status: 0 if all passed, 2 for bad input, 3 if steps remain and none has failed, 4 if something failed.
"""

import argparse
import math
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from cute_kernels.architectures import ARCHITECTURES, DEFAULT_ARCHITECTURE, Gpu
from cute_kernels.registry import Registry
from cute_kernels.registry.build import BuildError
from cute_kernels.workloads import WorkloadError, built_in_names
from tools.hardware import bundle
from tools.hardware.record import PASSED, SKIPPED, Record
from tools.hardware.runner import Runner, local_gpu_name
from tools.hardware.schedule import BUDGET
from tools.hardware.steps import STEPS, Timings, steps_named
from tools.measuring.report import print_report
from tools.measuring.results import CHECKOUT, FAILED_STATUS, OUT_OF_TIME_STATUS, REHEARSAL, BadInput


def parser() -> argparse.ArgumentParser:
    created = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = created.add_subparsers(required=True)
    names = ", ".join(step.name for step in STEPS)

    command = commands.add_parser("prepare", help="build every kernel that the steps need; takes the DSL and no GPU")
    command.set_defaults(action=prepare)
    option = command.add_argument
    option("folder", type=Path, metavar="DIR")
    option("--steps", metavar="S,..", help=f"of {names}; default: all")
    option("--workloads", nargs="+", default=[], choices=built_in_names(), metavar="NAME", help="to time; default: all")
    option("--arch", default=DEFAULT_ARCHITECTURE, choices=ARCHITECTURES)
    option("--sm-count", type=int, metavar="N", help="default: that of the architecture's reference chip")
    option("--registry", type=Path, default=CHECKOUT / "build" / "registry", help="to build in; default: %(default)s")
    option("--jobs", type=int, default=os.cpu_count(), metavar="N", help="default: one for each core")

    command = commands.add_parser("run", help="run the steps that have not finished; takes a GPU and no DSL")
    command.set_defaults(action=run)
    option = command.add_argument
    option("folder", type=Path, metavar="DIR")
    option("--steps", metavar="S,..", help=f"run these, even if they have finished: {names}")
    option("--budget", type=float, metavar="SECONDS", help=f"stop by then; default: {BUDGET}, or none in a rehearsal")
    option("--results", type=Path, metavar="FOLDER", help="default: DIR/results, from which an empty one starts")
    option("--restart", action="store_true", help="discard earlier results")
    option("--rehearse", action="store_true", help="in the simulator, with the DSL hidden; no time is real")

    command = commands.add_parser("publish", help="copy results that were brought back from a GPU to docs/results")
    command.set_defaults(action=publish)
    command.add_argument("folder", type=Path, metavar="FOLDER")
    command.add_argument("--resume", type=Path, metavar="DIR", help="also put them in DIR, for its next run")
    return created


def prepare(options: argparse.Namespace) -> int:
    from tools.hardware import preparation  # imports torch

    gpu, registry = Gpu.named(options.arch, options.sm_count), Registry(options.registry)
    steps = steps_named(options.steps)
    faults = preparation.prepare(options.folder, steps, options.workloads, gpu, registry, options.jobs)
    for fault in faults:
        print(f"FAILED: {fault}", file=sys.stderr)
    return FAILED_STATUS if faults else 0


def run(options: argparse.Namespace) -> int:
    budget = options.budget or (math.inf if options.rehearse else BUDGET)
    deadline, usual = time.monotonic() + budget, options.folder / ("rehearsal" if options.rehearse else "results")
    with tempfile.TemporaryDirectory(prefix="cute-kernels-check-") as scratch:
        manifest = bundle.unpack(options.folder, Path(scratch, "registry"))
        steps = steps_named(options.steps or ",".join(manifest["steps"]))
        if unprepared := [step.name for step in steps if step.name not in manifest["steps"]]:
            raise BadInput(f"{options.folder} was prepared without the step {unprepared[0]}")
        gpu = REHEARSAL if options.rehearse else local_gpu_name(manifest)
        target = f"{manifest['arch']} with {manifest['sm_count']} SMs"
        header = {"commit": manifest["commit"], "target": target, "rehearsal": options.rehearse}
        record = Record(options.results or usual)
        record.begin(header, gpu, usual, options.restart)
        Runner(manifest, record, Path(scratch), deadline).run(steps, again=bool(options.steps))

    results = record.combined(gpu)
    print_report(results, every_row=False)
    outcomes = {step.name: record.outcome(step.name) or "not run" for step in steps}
    for name, outcome in outcomes.items():
        print(f"{name:10} {outcome:10} {record.row(name).get('detail', '')}")
    print("Results and log:", record.folder, *([] if options.rehearse else record.publish()), sep="\n  ")
    # An unfinished step may already have failures, so look at those and not only at the outcomes.
    failures = [row["key"] for row in results["failures"]]
    timed = any(isinstance(step, Timings) for step in steps)
    if any(key.removeprefix("step/") in outcomes if key.startswith("step/") else timed for key in failures):
        return FAILED_STATUS
    return 0 if set(outcomes.values()) <= {PASSED, SKIPPED} else OUT_OF_TIME_STATUS


def publish(options: argparse.Namespace) -> int:
    record = Record(options.folder)
    record.load()
    if options.resume:
        bundle.read_manifest(options.resume)
    print("Wrote", *record.publish())
    if options.resume:
        Record(options.resume / "results").copy_from(record)
    return 0


def main(arguments: list[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    try:
        return options.action(options)
    except (BadInput, BuildError, WorkloadError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
