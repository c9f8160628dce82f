"""Suites that measure what is paid per connection and per query, rather than per row."""

import re
import subprocess
import time
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Callable

from harness import Cluster, Session, as_server_user, find

from . import workloads
from .method import CONTROL, PLAIN, PROFILED, Result, Rounds, Table, Variant, auto_explained, explained, progress
from .method import seconds, start
from .ratios import Control, Interval

LOOKUPS_IN_FUNCTION = 20000


def short_statements(rounds: Rounds) -> Table:
    """one-row lookups, profiled or timed, from a client and in a function; and lines of PL/pgSQL"""

    def from_client(session: Session, variant: Variant, count: int, pause: float) -> float:
        variant.apply(session)
        times = []
        for _ in range(count):
            if pause:
                time.sleep(pause)
            times.append(seconds(session, "EXECUTE lookup"))
        return median(times)

    def in_function(session: Session, variant: Variant) -> float:
        return variant.time(session, "SELECT pg_temp.lookups()") / LOOKUPS_IN_FUNCTION

    def arithmetic(session: Session, variant: Variant) -> float:
        return variant.time(session, "SELECT pg_temp.arithmetic()") / workloads.ARITHMETIC_LINES

    table = [["work", "stock's µs each", CONTROL, "ours, against stock"]]
    with start() as cluster, cluster.connect() as session:
        body = workloads.lookup_body(LOOKUPS_IN_FUNCTION)
        session.run(f"CREATE FUNCTION pg_temp.lookups() RETURNS void LANGUAGE plpgsql AS $$ {body} $$")
        session.run(
            f"CREATE FUNCTION pg_temp.arithmetic() RETURNS int LANGUAGE plpgsql AS $$ {workloads.ARITHMETIC} $$"
        )
        session.run(f"PREPARE lookup AS {workloads.LOOKUP}")
        back_to_back = partial(from_client, session, count=200, pause=0)
        apart = partial(from_client, session, count=5, pause=0.01)
        looped = partial(in_function, session)
        cases: dict[str, tuple[Callable[[Variant], float], Variant, Variant]] = {
            "a lookup from a client, under auto_explain": (back_to_back, auto_explained("off"), auto_explained("auto")),
            "a lookup in a function, under auto_explain": (looped, auto_explained("off"), auto_explained("auto")),
            "the same, under EXPLAIN ANALYZE": (looped, explained("off"), explained("auto")),
            "a line of arithmetic, under EXPLAIN ANALYZE": (
                partial(arithmetic, session),
                explained("off"),
                explained("auto"),
            ),
            "a lookup from a client, `profile = all`": (back_to_back, PLAIN, PROFILED),
            "the same, 10 ms apart": (apart, PLAIN, PROFILED),
        }
        for label, (run, stock, ours) in cases.items():
            runs = {"plain": partial(run, stock), CONTROL: partial(run, stock), "ours": partial(run, ours)}
            result = rounds.controlled(Result(rounds.run(label, runs, 75 if "apart" in label else 15)), 0.03)
            table.append([label, f"{1000 * result.ms():.3g}", *result.cells(CONTROL, "ours")])
    return table


def cursor(rounds: Rounds) -> Table:
    """microseconds to fetch one row from a cursor over many partitions"""
    variants = {
        "plain": PLAIN,
        "stock auto_explain": auto_explained("off"),
        "auto, auto_explain": auto_explained("auto"),
        "profile = all": PROFILED,
    }

    def fetch(session: Session, variant: Variant, name: str) -> float:
        variant.apply(session)
        took = mean(seconds(session, f'FETCH 1 FROM "{name}"') for _ in range(40))
        if not session.run(f'FETCH 1 FROM "{name}"'):
            session.run(f'MOVE ABSOLUTE 0 IN "{name}"')
        return took

    with start(data=workloads.PARTITIONS) as cluster, cluster.connect() as session:
        session.run("BEGIN")
        runs = {}
        for count in workloads.PARTITION_COUNTS:
            for name, variant in variants.items():
                variant.time(session, f'DECLARE "{count} {name}" SCROLL CURSOR FOR TABLE parts{count}')
                runs[f"{count} {name}"] = partial(fetch, session, variant, f"{count} {name}")
        result = Result(rounds.run("cursor", runs, 3))

    return [["partitions", *variants]] + [
        [f"{count:,}", *(format(1000 * result.ms(f"{count} {name}"), ".1f") for name in variants)]
        for count in workloads.PARTITION_COUNTS
    ]


def count_instructions(data: Path, libraries: str, script: str, has_history: bool = False) -> int:
    """Runs statements, one a line, in a single-user server under callgrind, and counts its main thread.

    What is done once a millisecond would count a hundredfold there, and is left out. So is reading the input, which
    takes a lock for each character once a process has had a thread.
    """
    output = data / "callgrind.out"
    left_out = [f"--toggle-collect={function}*" for function in ("RunSlowPath", "CheckCounter", "getc")]
    valgrind = ["valgrind", "--tool=callgrind", "--separate-threads=yes", "--fair-sched=yes", *left_out]
    valgrind += ["--collect-atstart=yes", f"--callgrind-out-file={output}"]
    server = ["postgres", "--single", "-D", str(data), "-c", f"shared_preload_libraries={libraries}"]
    server += ["-c", f"pg_tsc_instr.history_memory={int(has_history)}", "-c", "session_preload_libraries=", "postgres"]
    log = subprocess.run(as_server_user(valgrind + server), input=script, text=True, capture_output=True).stderr
    totals = re.search(r"^totals: (\d+)", Path(f"{output}-01").read_text(), re.M)
    if not totals or "ERROR" in log:
        raise RuntimeError(log)
    return int(totals[1])


def instructions(rounds: Rounds) -> Table:
    """the instructions that the library adds to a lookup (needs valgrind)"""
    with start() as tables:
        pass  # a single-user server needs it stopped

    def each(libraries: str, script: Callable[[int], str], has_history: bool = False) -> float:
        progress("instructions")
        few, many = (count_instructions(tables.data, libraries, script(count), has_history) for count in (3000, 6000))
        return (many - few) / 3000

    def prepared(setting: str, column: str = "grp") -> Callable[[int], str]:
        lookup = workloads.LOOKUP.replace("grp", column)
        function = "CREATE FUNCTION pg_temp.f(int) RETURNS int LANGUAGE sql SECURITY DEFINER AS 'SELECT $1'"
        return lambda count: f"SET {setting}\n{function}\nPREPARE lookup AS {lookup}\n" + "EXECUTE lookup\n" * count

    def looped(count: int) -> str:
        settings = "SET pg_tsc_instr.profile = 'all'; SET pg_tsc_instr.mode = sampled"
        return f"{settings}; SET pg_tsc_instr.sample_interval = 20\n{workloads.lookup_loop(5 * count)}\n"

    default = "pg_tsc_instr.profile = explain"
    cases = {
        CONTROL: ("", prepared(default), 1),
        "prepared, neither timed nor profiled": ("pg_tsc_instr", prepared(default), 1),
        "the same, calling a SECURITY DEFINER function": ("pg_tsc_instr", prepared(default, "pg_temp.f(grp)"), 1),
        "prepared, in the history, with query ids on both sides": (
            "pg_tsc_instr",
            prepared("compute_query_id = on"),
            1,
        ),
        "unprepared, in the history, which asks for its id": (
            "pg_tsc_instr",
            lambda count: f"{workloads.LOOKUP}\n" * count,
            1,
        ),
        "prepared, `profile = all`": ("pg_tsc_instr", prepared("pg_tsc_instr.profile = 'all'"), 1),
        "hot in a profiled PL/pgSQL loop": ("pg_tsc_instr", looped, 5),
    }
    count_instructions(tables.data, "", prepared(default)(1))  # the first run creates the temporary schema
    table = [["a lookup", "without the library", "added"]]
    for label, (libraries, script, lookups) in cases.items():
        stock = each("", script) / lookups
        added = each(libraries, script, "history" in label) / lookups - stock
        table.append([label, f"{stock:,.0f}", f"{round(added):,}"])
        if label == CONTROL:
            rounds.controls.append(Control(Interval(added, added, added), 20, 0))
    return table


def first_query(cluster: Cluster, load: str, mode: str) -> float:
    with cluster.connect() as session:
        session.run("LOAD 'plpgsql'; EXPLAIN ANALYZE SELECT 1")
        return seconds(session, f"{load}SET pg_tsc_instr.mode = {mode}; EXPLAIN ANALYZE SELECT 1")


def sleep_error(session: Session) -> float:
    plan = session.explain("SELECT pg_sleep(1)")
    return float(abs(find(plan, "Result")["Actual Total Time"] / plan["Execution Time"] - 1))


def startup(rounds: Rounds) -> Table:
    """what a new connection or worker pays, and how exact its first long time is"""
    load = "LOAD 'pg_tsc_instr'; "
    steps = {"stock": ("", "off"), "loaded": (load, "off"), "calibrated": (load, "auto")}
    with start("shared_preload_libraries = ''", "session_preload_libraries = ''") as cluster:
        times = rounds.run("startup", {name: partial(first_query, cluster, *how) for name, how in steps.items()}, 2)
        errors = []
        for _ in range(3):
            with cluster.connect() as session:
                session.run(f"{load}SELECT pg_sleep(0)")
                errors.append(sleep_error(session))

    def added(name: str) -> str:
        return f"{1000 * median(ours - stock for ours, stock in zip(times[name], times['stock'])):.2f} ms"

    return [
        ["in a new connection", "measured"],
        ["loading the library", added("loaded")],
        ["loading it, and calibrating for the first timed query", added("calibrated")],
        ["a node's one-second sleep against Execution Time, worst of 3", f"{100 * max(errors):.3f}%"],
    ]
