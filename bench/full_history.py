"""Suites on a history that is full: how long it takes to read, and what it keeps of a busy month."""

import os
import struct
import subprocess
import time
from pathlib import Path
from statistics import median

from busy_month import write_busy_month
from harness import Cluster, Session, sandbox

from .method import Rounds, Table, progress, seconds

PRELOAD = "shared_preload_libraries = pg_tsc_instr"
STATEMENTS = 200

READERS = [
    "pg_tsc_top()",
    "pg_tsc_history(45)",
    "pg_tsc_history_nodes()",
    "pg_tsc_timeline()",
    "pg_tsc_load()",
    "pg_tsc_calls()",
    "pg_tsc_top_by('action')",
    "pg_tsc_top_by('table')",
    "pg_tsc_latency(45)",
    "pg_tsc_slowest()",
    "pg_tsc_blockers()",
    "pg_tsc_changes(now() - interval '15 days')",
    "pg_tsc_report()",
]

# The steps that the scripted clock makes, oldest first: how many seconds apart they are, and how many.
MONTH_OF_TICKS = [(3600, 23 * 24), (600, 6 * 144), (60, 22 * 60), (10, 720)]

# The oldest days have 24 ticks, which must be long enough for several rounds of samples on a machine at full load.
TICK_SECONDS = 0.03


def await_history(session: Session) -> None:
    session.run("CREATE EXTENSION IF NOT EXISTS pg_tsc_instr")
    while session.status()["history"].startswith("no:"):
        time.sleep(0.1)
    session.run("SELECT pg_tsc_history_info()")


def first_reading(cluster: Cluster, call: str, times: int) -> str:
    """Each reading has a new connection, because a second one would reuse the first one's memory."""

    def megabytes(session: Session, name: str) -> float:
        return int(Path(f"/proc/{session.pid}/status").read_text().split(f"{name}:")[1].split()[0]) / 1024

    took = []
    for _ in range(times):
        with cluster.connect() as session:
            before = megabytes(session, "VmSize")
            took.append(seconds(session, f"SELECT count(*) FROM {call}"))
            grown = megabytes(session, "VmPeak") - before
    return f"{1000 * median(took):,.0f} ms, {grown:.0f} MB"


def reading_costs(tens: int) -> list[str]:
    progress(f"filling {64 * tens} MB")
    with Cluster("full_history") as cluster:
        pass
    write_busy_month(cluster.data, STATEMENTS * tens)
    settings = [PRELOAD, "pg_tsc_instr.history = off", f"pg_tsc_instr.history_memory = {64 * tens}MB"]
    with Cluster("full_history", settings) as cluster, cluster.connect() as session:
        await_history(session)
        time.sleep(tens)  # it saves what it has loaded
        used = session.value("SELECT used_bytes::float8 / memory_bytes FROM pg_tsc_history_info()")
        costs = [first_reading(cluster, call, 9 if tens == 1 else 3) for call in READERS]
        session.run("SELECT pg_tsc_history_reset()")
    return [f"{64 * tens} MB, {STATEMENTS * tens:,} statements, {used:.0%} in use", *costs]


def history_readers(_: Rounds) -> Table:
    """the time and the memory that each reader takes for the whole of a full history, at two sizes"""
    labels = ["reader", *(f"`{call}`" for call in READERS)]
    return [list(row) for row in zip(labels, reading_costs(1), reading_costs(10))]


def count_kept(session: Session, length: str, step: str, among: int) -> str:
    """Says how many of the costliest statements have time, and how many have calls, in each whole step of a window."""
    end = f"date_bin('{step}', now(), '2000-01-01 UTC')"
    window = f"{end} - interval '{length}', {end}, '{step}'"
    counts = [
        session.value(
            f"""WITH rows AS (SELECT DISTINCT time, query FROM pg_tsc_{view}({window}) WHERE {column} > 0),
            costliest AS (SELECT query FROM pg_tsc_top() WHERE query LIKE 'SELECT pg_sleep%' LIMIT {among})
            SELECT count(*) FROM costliest c
            WHERE (SELECT count(*) FROM rows WHERE query = c.query) = (SELECT count(DISTINCT time) FROM rows)"""
        )
        for view, column in (("load", "seconds"), ("calls", "calls"))
    ]
    return f"{counts[0]} with time, {counts[1]} with counts, of {among}"


def history_month(_: Rounds) -> Table:
    """what the default memory keeps of 200 busy statements, while a scripted clock runs through a month"""
    clock = sandbox() / "month.clock"
    clock.write_bytes(struct.pack("q", 0))
    script = sandbox() / "month.pgbench"
    script.write_text(
        "\\set ms random(10, 40)\nSELECT pg_sleep(:ms / 1000.0) AS statement_:client_id"
        " FROM pg_sleep(:ms / 2000.0) a, LATERAL (SELECT pg_sleep(:ms / 4000.0) OFFSET 0) b;\n"
    )
    settings = [PRELOAD, f"max_connections = {STATEMENTS + 10}", "pg_tsc_instr.history_interval = 2ms"]
    with Cluster("month", settings, {"TIME_OF_DAY": clock}) as cluster, cluster.connect() as session:
        await_history(session)
        command = ["pgbench", "-h", str(cluster.data), "-n", f"-c{STATEMENTS}", "-T9999", "-f", str(script)]
        with subprocess.Popen(command) as load, open(clock, "r+b", 0) as file:
            time.sleep(3)
            offset = 0
            for apart, count in MONTH_OF_TICKS:
                progress(f"steps {apart} s apart")
                for _tick in range(count):
                    os.pwrite(file.fileno(), struct.pack("q", offset := offset + apart), 0)
                    time.sleep(TICK_SECONDS)
            load.terminate()
        used, folds = session.run("SELECT used_bytes / 2^20, dealloc FROM pg_tsc_history_info()")[0]
        late_ms = session.value("SELECT max_late_ms FROM pg_tsc_history_info()")
        return [
            ["after 30 days", ""],
            ["statements in every hour of the last day", count_kept(session, "23 hours", "1 hour", STATEMENTS)],
            ["of the 20 costliest, in every day", count_kept(session, "28 days", "1 day", 20)],
            ["memory in use; compactions that folded", f"{used:.0f} MB; {folds}"],
            ["the longest delay of a round of samples", f"{late_ms:.0f} ms"],
        ]
