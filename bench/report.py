"""A run as Markdown: its tables, how xnorm stands against its peers, and every cell with no figure.

A run is the JSON that `python -m bench` saves: `device`, `versions` and `records`, one for each cell.
"""

from __future__ import annotations

import json
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from bench.suites import CONTENDERS, OURS, PEERS
from bench.workloads import Workload

Run = dict[str, Any]
Record = dict[str, Any]

BEHIND = 1.02  # slower than this, against the best peer, is called out


def load(paths: Iterable[Path]) -> Run:
    """Saved runs as one. Where two have the same cell, the later one counts."""
    runs = []
    for path in paths:
        try:
            run = json.loads(path.read_text())
            runs.append({key: run[key] for key in ("device", "versions", "records")})
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is not a saved run ({type(error).__name__}: {error})") from None
    if len(devices := {run["device"] for run in runs}) > 1:
        raise ValueError(f"got runs from {' and '.join(sorted(devices))}; expected one device")
    cells = {(r["probe"], *_key(r)): r for run in runs for r in run["records"]}
    return runs[-1] | {"records": list(cells.values())}


def share(record: Record) -> float:
    """In % of copy speed."""
    return 100 * record["copy_seconds"] / record["value"]


def render(run: Run) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    device, host, first, memory = (
        [r for r in run["records"] if r["probe"] == probe]
        for probe in ("device", "host", "compile", "memory")
    )
    timed = [r for r in device if "value" in r]
    sections = [
        _table("Device time, µs", device, lambda r: f"{r['value'] * 1e6:.1f}"),
        _table("Share of copy speed, %", device, lambda r: f"{share(r):.0f}"),
        _against_plain(timed),
        *_speed_ups(timed),
        _list("More than 2% behind the best peer", _behind(timed)),
        _table("Host time of a call, µs", host, lambda r: f"{r['value'] * 1e6:.1f}"),
        _table("First call of a new configuration, s", first, lambda r: f"{r['value']:.2f}"),
        _table("Peak memory beyond inputs and outputs, % of one input", memory, _extra_memory),
    ]
    if not any("value" in r for r in run["records"]):
        sections = [_table("Results, checked and not measured", run["records"], lambda r: r["status"])]
    heading = f"{run['device']}; {versions}. Cells are forward / train."
    sections = [heading, *sections, _list("No figure", _failures(run["records"]))]
    return "\n\n".join(section for section in sections if section)


def _key(record: Record) -> tuple[str, str, str]:
    return record["workload"], record["contender"], record["mode"]


def _extra_memory(record: Record) -> str:
    return f"{100 * record['value'] / Workload.parse(record['workload']).array_bytes:.2f}"


def _table(title: str, records: list[Record], show: Callable[[Record], str]) -> str:
    if not records:
        return ""
    by_key = {_key(r): r for r in records}
    contenders = [name for name in CONTENDERS if any(r["contender"] == name for r in records)]

    def entry(workload: str, contender: str) -> str:
        found = [
            by_key[key] for mode in ("forward", "train") if (key := (workload, contender, mode)) in by_key
        ]
        if len({r["status"] for r in found}) == 1 and not any("value" in r for r in found):
            return "" if found[0]["status"] == "lacks" else found[0]["status"]
        return " / ".join(show(r) if "value" in r else r["status"] for r in found)

    workloads = dict.fromkeys(r["workload"] for r in records)
    rows = [["workload", *contenders], *([w, *(entry(w, name) for name in contenders)] for w in workloads)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = ("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)
    return "\n".join([f"**{title}**", "", *lines])


def _list(title: str, items: list[str]) -> str:
    return "\n".join([f"**{title}**", "", *(f"- {item}" for item in items)]) if items else ""


def _against_plain(timed: list[Record]) -> str:
    plain = {_key(r): r["value"] for r in timed}
    ratios = [
        r | {"value": r["value"] / plain[key]}
        for r in timed
        if "+" in r["contender"]
        and (key := (r["workload"], r["contender"].split("+")[0], r["mode"])) in plain
    ]
    return _table("Device time over the plain call's", ratios, lambda r: f"{r['value']:.3f}")


def _with_best_peer(timed: list[Record]) -> list[tuple[Record, Record]]:
    slowest_first = sorted((r for r in timed if r["contender"] in PEERS), key=lambda r: -r["value"])
    best = {(r["workload"], r["mode"]): r for r in slowest_first}
    return [
        (r, best[key])
        for r in timed
        if r["contender"] in OURS and (key := (r["workload"], r["mode"])) in best
    ]


def _speed_ups(timed: list[Record]) -> list[str]:
    ratios: dict[str, list[float]] = {}
    for ours, peer in _with_best_peer(timed):
        if ours["mode"] == "train" and Workload.parse(ours["workload"]).is_norm:
            ratios.setdefault(ours["contender"], []).append(peer["value"] / ours["value"])
    return [
        f"{name} trains {statistics.geometric_mean(each):.2f} times as fast as the best peer of each "
        f"of {len(each)} norm workloads (geometric mean)."
        for name, each in ratios.items()
    ]


def _behind(timed: list[Record]) -> list[str]:
    return [
        f"{', '.join(_key(ours))}: {ours['value'] / peer['value']:.2f} times {peer['contender']}'s time"
        for ours, peer in _with_best_peer(timed)
        if ours["value"] > BEHIND * peer["value"]
    ]


def _failures(records: list[Record]) -> list[str]:
    workloads: dict[str, dict[str, None]] = {}
    for r in records:
        if "reason" in r:
            verb = f"is {r['status']}" if r["status"] in ("missing", "wrong") else r["status"]
            workloads.setdefault(f"{r['contender']} {verb} ({r['reason']})", {})[r["workload"]] = None
    return [
        f"{what}: {', '.join(names) if len(names) <= 3 else f'{len(names)} workloads'}"
        for what, names in workloads.items()
    ]
