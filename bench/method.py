"""The measuring method: shuffled rounds, and the median ratio within a round."""

import random
import sys
import time
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import Callable, Mapping

from harness import AUTO_EXPLAIN, Cluster, Session, sandbox

from . import workloads
from .ratios import Control, Interval, ratio

Table = list[list[str]]

# The baseline, run a second time.
CONTROL = "control"

SETTINGS = [
    "shared_buffers = 512MB",
    "work_mem = 64MB",
    "jit = off",
    "max_parallel_workers_per_gather = 0",
    "autovacuum = off",
    "max_locks_per_transaction = 256",
    "max_wal_size = 10GB",
    "shared_preload_libraries = pg_tsc_instr",
    "pg_tsc_instr.history_memory = 0",
    "session_preload_libraries = auto_explain",
]


@dataclass(frozen=True)
class Variant:
    """A way to run a statement. Settings that it does not name have their defaults."""

    settings: Mapping[str, object]
    options: str = ""  # of EXPLAIN, if that is used

    def apply(self, session: Session) -> None:
        session.run("RESET ALL")
        session.set(self.settings)

    def time(self, session: Session, sql: str) -> float:
        self.apply(session)
        return seconds(session, f"EXPLAIN ({self.options}) {sql}" if self.options else sql)


PLAIN = Variant({"pg_tsc_instr.mode": "off"})
PROFILED = Variant({"pg_tsc_instr.profile": "all"})


def explained(mode: str, buffers: bool = False, timing: bool = True) -> Variant:
    return Variant({"pg_tsc_instr.mode": mode}, f"ANALYZE, BUFFERS {buffers}, TIMING {timing}")


def auto_explained(mode: str, buffers: bool = False) -> Variant:
    return Variant({"pg_tsc_instr.mode": mode, "auto_explain.log_buffers": buffers, **AUTO_EXPLAIN})


def progress(text: str) -> None:
    """Rewrites one line on a terminal, and elsewhere adds a line now and then."""
    if sys.stderr.isatty():
        print(f"\r\033[K{text}\r", end="", file=sys.stderr, flush=True)
    elif text and (": round" not in text or text.endswith(": round 1")):
        print(text, file=sys.stderr, flush=True)


def start(
    *settings: str, data: workloads.Data = workloads.TABLES, fake: Mapping[str, object] | None = None, bindir: str = ""
) -> Cluster:
    """Starts a server on some data, which the first suite to ask for it loads."""
    name = f"{data.name}_older" if bindir else data.name
    is_new = not (sandbox() / "clusters" / name).exists()
    cluster = Cluster(name, [*SETTINGS, *settings], fake, bindir)
    if is_new:
        progress(f"loading {data.name}")
        with cluster.connect() as session:
            for sql in ("CREATE EXTENSION pg_tsc_instr", *data.statements, "VACUUM FREEZE ANALYZE", "CHECKPOINT"):
                session.run(sql)
    return cluster


def seconds(session: Session, sql: str) -> float:
    begin = time.perf_counter()
    session.run(sql)
    return time.perf_counter() - begin


def lengthen(session: Session, query: str, target: float) -> str:
    """Repeats a query that refers to g, so that the plain statement takes about so many seconds."""
    once = median(PLAIN.time(session, workloads.repeated(query, 1)) for _ in range(5))
    return workloads.repeated(query, max(round(target / once), 1))


@dataclass
class Result:
    """The seconds of each variant in each round. One of them is "plain"."""

    times: dict[str, list[float]]

    def ms(self, name: str = "plain") -> float:
        return 1000 * median(self.times[name])

    def slowdown(self, name: str, baseline: str = "plain") -> Interval:
        return ratio(self.times[name], self.times[baseline])

    def cells(self, *names: str) -> list[str]:
        return [str(self.slowdown(name)) if name in self.times else "" for name in names]


@dataclass
class Rounds:
    """Runs a suite's measurements, each for as many rounds as fit its time, and keeps their controls."""

    most: int
    time_factor: float
    counts: list[int] = field(default_factory=list)
    controls: list[Control] = field(default_factory=list)

    def run(
        self, label: str, runs: Mapping[str, Callable[[], float]], budget: float, warm_up: bool = True
    ) -> dict[str, list[float]]:
        """Calls each function once a round in shuffled order. The budget is in seconds; one round is always run."""
        begin = time.monotonic()
        if warm_up:
            for run in runs.values():
                run()

        results: dict[str, list[float]] = {name: [] for name in runs}
        for count in range(1, self.most + 1):
            progress(f"{label}: round {count}")
            for name in random.sample(list(runs), len(runs)):
                results[name].append(runs[name]())
            spent = time.monotonic() - begin
            if spent + spent / (count + warm_up) > budget * self.time_factor:
                break
        progress("")
        self.counts.append(count)
        return results

    def controlled(self, result: Result, tolerance: float) -> Result:
        self.controls.append(Control(result.slowdown(CONTROL), tolerance))
        return result

    def compare(
        self, session: Session, label: str, sql: str, variants: Mapping[str, Variant], budget: float, tolerance: float
    ) -> Result:
        """Times variants of a query against the plain one. A long query warms up on that alone."""
        is_short = min(PLAIN.time(session, sql) for _ in range(2)) < 0.5
        everything = {"plain": PLAIN, CONTROL: PLAIN, **variants}
        runs = {name: partial(variant.time, session, sql) for name, variant in everything.items()}
        return self.controlled(Result(self.run(label, runs, budget, warm_up=is_short)), tolerance)
