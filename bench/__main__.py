"""`python -m bench [suite]`: check and time xnorm beside its peers. `report` and `plot` read saved runs."""

from __future__ import annotations

import argparse
import fnmatch
import json
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from bench import report
from bench.pool import Outcome, Pool, WorkerLost
from bench.suites import CONTENDERS, OURS, PEERS, SUITES, Cell, Suite
from bench.workloads import GRAMMAR, Workload

CONTENDER_SETS = {"ours": OURS, "peers": PEERS}
MAX_WORKERS = 14  # each holds up to 5 GB of device memory


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    commands = top.add_subparsers(dest="command", metavar="suite")
    for name, suite in SUITES.items():
        add = commands.add_parser(
            name, help=suite.summary + " (the default)" * (name == "table")
        ).add_argument
        add(
            "-c",
            "--contenders",
            nargs="+",
            choices=[*CONTENDER_SETS, *CONTENDERS],
            default=suite.contenders,
            metavar="NAME",
            help=f"of ours, peers, {', '.join(CONTENDERS)} (default: {' '.join(suite.contenders)})",
        )
        add(
            "-w",
            "--workloads",
            nargs="+",
            metavar="NAME",
            help=f"patterns that pick from the suite, such as 'rms-*', or any {GRAMMAR}",
        )
        add("-m", "--modes", nargs="+", choices=("forward", "train"), default=suite.modes)
        add("-o", "--output", type=Path, default=Path(f"bench-{name}.json"), help="default: %(default)s")
        add("-j", "--workers", type=_positive, help="processes; each needs up to 5 GB of device memory")
        add("--every", type=_positive, default=1, metavar="N", help="take only each Nth workload")
        add("--check", action="store_true", help="only check results, on a few rows; needs no GPU")
        add("-q", "--quiet", action="store_true", help="no line for each cell")
    for name, summary in (("report", "print saved runs, merged"), ("plot", "draw saved runs of widths")):
        commands.add_parser(name, help=summary).add_argument("runs", nargs="+", type=Path, metavar="JSON")
    commands.choices["plot"].add_argument("-o", "--output", type=Path, default=Path("bench-widths.png"))
    return top


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text!r}; expected a positive integer")
    return int(text)


def select(suite: Suite, args: argparse.Namespace) -> list[Cell]:
    contenders = [name for given in args.contenders for name in CONTENDER_SETS.get(given, (given,))]
    known = [name for names in suite.workloads.values() for name in names]
    patterns = args.workloads or ["*"]
    extra = [pattern for pattern in patterns if not fnmatch.filter(known, pattern)]
    cells = []
    for probe, names in suite.workloads.items():
        picked = [name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]
        for w in map(Workload.parse, picked[:: args.every] + extra):
            w = w.with_few_rows() if args.check else w
            modes = [mode for mode in w.modes if mode in args.modes]
            cells += [Cell(w, contender, mode, probe) for contender in contenders for mode in modes]
    if not cells:
        raise ValueError("nothing to run: quantised workloads have no training mode")
    return list(dict.fromkeys(cells))


def run_suite(suite: Suite, args: argparse.Namespace) -> report.Run:
    cells = select(suite, args)
    workers = min(args.workers or min(os.cpu_count() or 1, MAX_WORKERS), len(cells))
    records: dict[Cell, report.Record] = {}
    start, counts = time.monotonic(), Counter[str]()

    def progress(stage: str, cell: Cell, outcome: Outcome) -> None:
        counts[stage] += 1
        if not args.quiet or counts[stage] % 50 == 0:
            what = f"{cell.workload.name} {cell.contender} {cell.mode}: {outcome['status']}"
            print(
                f"[{time.monotonic() - start:5.1f} s] {stage} {counts[stage]}/{len(cells)} {what}",
                file=sys.stderr,
            )

    def save() -> None:
        run["records"] = [records[cell] for cell in cells if cell in records]
        args.output.write_text(json.dumps(run) + "\n")

    args.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        cold = {"TRITON_CACHE_DIR": empty} if "compile" in suite.workloads else {}
        with Pool(workers, cold) as pool:
            run: dict[str, Any] = pool.ask("machine")
            if run["device"] == "cpu" and not args.check:
                raise ValueError("there is no GPU to time on; --check checks the results without one")
            for cell, outcome in pool.run(cells, None if args.check else suite.budget, progress):
                records[cell] = _record(cell, outcome, pool)
                save()
    return run


def _record(cell: Cell, outcome: Outcome, pool: Pool) -> report.Record:
    w = cell.workload
    record = {
        "workload": w.name,
        "contender": cell.contender,
        "mode": cell.mode,
        "probe": cell.probe,
    } | outcome
    if cell.probe == "device" and "value" in outcome:
        record["copy_seconds"] = pool.ask("copy_seconds", w.least_bytes(cell.mode))
    return record


def main(argv: list[str]) -> int:
    """The exit status is 1 if xnorm failed on any cell, and 2 for a bad argument."""
    if not argv or (argv[0].startswith("-") and argv[0] not in ("-h", "--help")):
        argv = ["table", *argv]
    args = parser().parse_args(argv)
    try:
        if args.command == "plot":
            from bench import plot

            plot.save(report.load(args.runs), args.output)
            return 0
        run = report.load(args.runs) if args.command == "report" else run_suite(SUITES[args.command], args)
    except (ValueError, OSError) as error:
        print(f"python -m bench: error: {error}", file=sys.stderr)
        return 2
    except WorkerLost as error:
        print(f"python -m bench: a worker failed between cells: {error}", file=sys.stderr)
        return 1
    print(report.render(run))
    return int(any(r["status"] != "ok" for r in run["records"] if r["contender"] not in PEERS))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
