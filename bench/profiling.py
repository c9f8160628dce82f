"""Suites that measure what profile = all costs, on a server that can be watched."""

import os
import random
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median
from typing import Sequence

from harness import Cluster, Session

from . import workloads
from .method import CONTROL, PLAIN, PROFILED, Result, Rounds, Table, Variant, auto_explained, seconds, start
from .ratios import ratio

WATCH_INTERVAL = 0.1

# Each lasts about as long as that interval, or longer, so that every watched run is read.
WORK = {
    "2,500 one-row lookups from a client": ["EXECUTE lookup"] * 2500,
    "the three tight plans in a row": list(workloads.TIGHT.values()),
    "a PL/pgSQL loop of 25,000 lookups": [workloads.lookup_loop(25000)],
}


def run_all(session: Session, variant: Variant, statements: Sequence[str]) -> float:
    variant.apply(session)
    return sum(seconds(session, sql) for sql in statements)


class Watcher:
    """Reads another backend's profile while that one works, and counts the rows that it is shown."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.rows = 0

    def watch(self, pid: int, done: threading.Event) -> None:
        delay = random.uniform(0, WATCH_INTERVAL)
        while not done.wait(delay):
            self.rows += self.session.value("SELECT count(*) FROM pg_tsc_profile(%s)", pid)
            delay = WATCH_INTERVAL

    def run_watched(self, session: Session, statements: Sequence[str]) -> float:
        done = threading.Event()
        with ThreadPoolExecutor() as pool:
            watching = pool.submit(self.watch, session.pid, done)
            try:
                return run_all(session, PROFILED, statements)
            finally:
                done.set()
                watching.result()


def profile(rounds: Rounds) -> Table:
    """slowdowns of profile = all, unwatched and watched ten times a second"""
    variants = {"plain": PLAIN, CONTROL: PLAIN, "stock auto_explain": auto_explained("off")}
    variants["profile = all"] = PROFILED
    names = [*list(variants)[1:], "watched"]
    table = [["work", "plain ms", *names]]
    with start() as cluster, cluster.connect() as session, cluster.connect() as other:
        session.run(f"PREPARE lookup AS {workloads.LOOKUP}")
        watcher = Watcher(other)
        for label, statements in WORK.items():
            runs = {name: partial(run_all, session, variant, statements) for name, variant in variants.items()}
            runs["watched"] = partial(watcher.run_watched, session, statements)
            result = rounds.controlled(Result(rounds.run(label, runs, 30)), 0.05)
            table.append([label, f"{result.ms():.0f}", *result.cells(*names)])
    if watcher.rows == 0:
        raise RuntimeError("the watcher was never shown a profile")
    return table


def run_pgbench(cluster: Cluster, variant: Variant, *arguments: str) -> str:
    options = " ".join(f"-c {name}={value}" for name, value in variant.settings.items())
    command = ["pgbench", "-h", str(cluster.data), *arguments]
    done = subprocess.run(command, env=os.environ | {"PGOPTIONS": options}, text=True, capture_output=True)
    if done.returncode != 0:
        raise RuntimeError(done.stderr)
    return done.stdout


def select_only_tps(cluster: Cluster, variant: Variant, count: int = 2000) -> float:
    output = run_pgbench(cluster, variant, "--select-only", "--no-vacuum", "--client=2", f"--transactions={count}")
    return float(re.findall(r"tps = ([\d.]+)", output)[0])


def pgbench(rounds: Rounds) -> Table:
    """pgbench's select-only throughput, with and without profile = all"""
    variants = {"plain": PLAIN, CONTROL: PLAIN, "profile = explain": Variant({}), "profile = all": PROFILED}
    with start("session_preload_libraries = ''") as cluster:
        run_pgbench(cluster, PLAIN, "--initialize", "--scale=5")
        runs = {name: partial(select_only_tps, cluster, variant) for name, variant in variants.items()}
        tps = rounds.controlled(Result(rounds.run("pgbench", runs, 60)), 0.03).times
    rows = [[name, f"{median(tps[name]):,.0f}", str(ratio(tps[name], tps["plain"]))] for name in tps]
    return [["variant", "transactions a second", "ratio"], *rows]
