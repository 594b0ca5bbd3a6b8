"""Runs cells in worker processes: all compile at once, then they take turns on an otherwise idle GPU.

Compiling takes a hundred times as long as timing, and this way it is spread over the CPU's cores. A cell
that crashes or hangs its process costs only its own figure.
"""

from __future__ import annotations

import faulthandler
import multiprocessing
import os
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from bench.suites import Cell

Outcome = dict[str, Any]

TIMEOUT = 180  # seconds for one request
WORKER_ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # the workers already fill the cores
    "OMP_NUM_THREADS": "1",
}


class WorkerLost(Exception):
    pass


class Worker:
    """A process that runs the functions of `bench.probes` on request."""

    def __init__(self, environment: dict[str, str]) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, environment), daemon=True)
        self._process.start()
        theirs.close()
        self.lost = False

    def ask(self, function: str, *arguments: Any) -> Any:
        try:
            self._pipe.send((function, arguments))
            if self._pipe.poll(TIMEOUT):
                return self._pipe.recv()
            reason = f"no answer in {TIMEOUT} s"
        except (EOFError, OSError):
            self._process.join(5)
            reason = f"its process ended with status {self._process.exitcode}"
        self.stop()
        raise WorkerLost(reason)

    def run(self, function: str, *arguments: Any) -> Outcome:
        """Like `ask`, for the functions that return an outcome. A crash is one more outcome."""
        try:
            outcome = self.ask(function, *arguments)
            if outcome["status"] != "ok" and not self.ask("device_works"):
                self.stop()
        except WorkerLost as error:
            return {"status": "crashes", "reason": str(error)}
        return outcome

    def dismiss(self) -> None:
        self._pipe.close()

    def stop(self) -> None:
        self.lost = True
        self._process.kill()


def _serve(pipe: Connection, environment: dict[str, str]) -> None:
    faulthandler.enable()
    os.environ.update(environment)
    from bench import probes

    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            return
        pipe.send(getattr(probes, function)(*arguments))


class Pool:
    def __init__(self, size: int, environment: dict[str, str]) -> None:
        self._environment = WORKER_ENVIRONMENT | environment
        self._workers = [Worker(self._environment) for _ in range(size)]

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.dismiss()
        time.sleep(0.2)  # enough for them to clean up; unloading the frameworks would take seconds more
        for worker in self._workers:
            worker.stop()

    def ask(self, function: str, *arguments: Any) -> Any:
        return self._worker(0).ask(function, *arguments)

    def run(
        self, cells: list[Cell], budget: float | None, progress: Callable[[str, Cell, Outcome], None]
    ) -> Iterator[tuple[Cell, Outcome]]:
        """Yield each cell's final outcome. With no `budget`, cells are checked and not measured."""
        while cells:
            holders: dict[Cell, Worker] = {}
            for cell, worker, outcome in self._prepare(cells):
                progress("checked", cell, outcome)
                if budget is None or outcome["status"] != "ok" or "value" in outcome:
                    yield cell, outcome
                else:
                    holders[cell] = worker
            # Graph replays first: CUPTI stays attached to a process, which may slow them.
            ready = sorted((c for c in cells if c in holders), key=lambda c: _timed_by_cupti(c.contender))
            cells = []
            for cell in ready:
                if holders[cell].lost:
                    cells.append(cell)  # another cell took its process down, so it is prepared again
                    continue
                outcome = holders[cell].run("measure", cell, budget)
                progress("measured", cell, outcome)
                yield cell, outcome

    def _worker(self, slot: int) -> Worker:
        if self._workers[slot].lost:
            self._workers[slot] = Worker(self._environment)
        return self._workers[slot]

    def _prepare(self, cells: list[Cell]) -> Iterator[tuple[Cell, Worker, Outcome]]:
        backlog = _Backlog(cells)
        done: queue.Queue[tuple[Cell, Worker, Outcome]] = queue.Queue()

        def feed(slot: int) -> None:
            while cell := backlog.take(slot):
                worker = self._worker(slot)
                done.put((cell, worker, worker.run("prepare", cell)))

        for slot in range(len(self._workers)):
            threading.Thread(target=feed, args=(slot,), daemon=True).start()
        for _ in cells:
            yield done.get()


class _Backlog:
    """Hands out cells. A worker stays with one contender while it can: a compiler takes seconds to start."""

    def __init__(self, cells: list[Cell]) -> None:
        self._lock = threading.Lock()
        self._serving: dict[int, str] = {}
        self._cells: dict[str, list[Cell]] = {}
        # The slow ones first. The slowest is FLA's SwiGLU, which autotunes 30 configurations of each kernel.
        for cell in sorted(cells, key=lambda cell: (cell.workload.is_norm, cell.mode != "train")):
            self._cells.setdefault(cell.contender, []).append(cell)

    def take(self, slot: int) -> Cell | None:
        with self._lock:
            if not self._cells.get(self._serving.get(slot, "")):
                crew = Counter(self._serving.values())
                self._serving[slot] = max(self._cells, key=lambda c: len(self._cells[c]) / (1 + crew[c]))
            cells = self._cells[self._serving[slot]]
            return cells.pop(0) if cells else None


def _timed_by_cupti(contender: str) -> bool:
    return contender in ("xla", "xnorm-torch+cupti") or contender.startswith("xnorm-jax")
