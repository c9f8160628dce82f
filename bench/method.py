"""The measuring method: shuffled rounds, and the median ratio within a round."""

import random
import sys
import time
from dataclasses import dataclass
from statistics import median
from typing import Callable, Iterable, Mapping, Sequence

from harness import Cluster, Session

from . import workloads

Table = list[list[str]]

SETTINGS = [
    "shared_buffers = 512MB",
    "work_mem = 64MB",
    "jit = off",
    "max_parallel_workers_per_gather = 0",
    "autovacuum = off",
    "max_locks_per_transaction = 256",
    "max_wal_size = 10GB",
]
PRELOAD = "shared_preload_libraries = pg_tsc_instr"


@dataclass(frozen=True)
class Variant:
    mode: str = "off"
    options: str = ""  # of EXPLAIN; the plain query has none


def explained(mode: str, buffers: bool = False, timing: bool = True) -> Variant:
    return Variant(mode, f"ANALYZE, BUFFERS {buffers}, TIMING {timing}")


def progress(text: str) -> None:
    """Rewrites one line on a terminal, and elsewhere adds a line now and then."""
    if sys.stderr.isatty():
        print(f"\r\033[K{text}\r", end="", file=sys.stderr, flush=True)
    elif text and ("round" not in text or "0 of" in text):
        print(text, file=sys.stderr, flush=True)


def start(name: str, *data: str, preload: str = PRELOAD, fake: Mapping[str, object] | None = None) -> Cluster:
    """Starts a cluster with the basic tables and any others."""
    progress(f"{name}: loading data")
    cluster = Cluster(name, [*SETTINGS, preload], fake)
    with cluster.connect() as session:
        for sql in (workloads.BASIC_DATA, *data, "VACUUM FREEZE ANALYZE", "CHECKPOINT"):
            session.run(sql)
    return cluster


def seconds(session: Session, sql: str) -> float:
    begin = time.perf_counter()
    session.run(sql)
    return time.perf_counter() - begin


def in_rounds(label: str, runs: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Calls each function once a round in shuffled order, after a round to warm up."""
    results: dict[str, list[float]] = {name: [] for name in runs}
    for number in range(rounds + 1):
        progress(f"{label}: round {number} of {rounds}")
        for name in random.sample(list(runs), len(runs)):
            results[name].append(runs[name]())
    progress("")
    return {name: values[1:] for name, values in results.items()}


def median_ratio(values: Sequence[float], baseline: Sequence[float]) -> float:
    return median(value / base for value, base in zip(values, baseline))


@dataclass
class Result:
    ms: dict[str, float]
    slowdown: dict[str, float]

    def left(self, name: str, stock: str = "stock") -> float:
        """The share of stock's overhead that a variant leaves."""
        return (self.slowdown[name] - 1) / (self.slowdown[stock] - 1)


def compare(session: Session, label: str, sql: str, variants: Mapping[str, Variant], rounds: int) -> Result:
    """Times variants of a query against the plain one, which also runs as "control"."""

    def runner(variant: Variant) -> Callable[[], float]:
        def run() -> float:
            session.set_mode(variant.mode)
            return seconds(session, f"EXPLAIN ({variant.options}) {sql}" if variant.options else sql)

        return run

    everything = {"plain": Variant(), "control": Variant(), **variants}
    times = in_rounds(label, {name: runner(variant) for name, variant in everything.items()}, rounds)
    return Result(
        {name: 1000 * median(values) for name, values in times.items()},
        {name: median_ratio(values, times["plain"]) for name, values in times.items()},
    )


def fixed(values: Iterable[float], digits: int = 2) -> list[str]:
    return [f"{value:.{digits}f}" for value in values]
