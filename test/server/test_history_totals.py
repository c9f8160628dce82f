"""The history adds up to the database's time."""

import errno
import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness import Cluster, as_server_user, sandbox
from histories import SERVER, SETTINGS, History, history_cluster, history_server, reader_of, statement, top
from history_file import NAME
from plans import wait_until, worker_pid
from profiles import select
from test_filters import call_numbers

TABLES = """
CREATE TABLE IF NOT EXISTS numbers AS SELECT generate_series(1, 20000) AS id;
CREATE TABLE IF NOT EXISTS tills AS SELECT generate_series(1, 3) AS id, 0 AS cash"""
DEFAULT_RATE = "pg_tsc_instr.history_interval = 10ms"
cluster = history_cluster(schema=TABLES)

SCRIPTS = {
    "scan": "SELECT count(*) FROM numbers WHERE id % 7 = :client_id;",
    "sleep": "SELECT pg_sleep(0.002);",
    "write": "\\set id random(1, 3)\nUPDATE tills SET cash = cash + 1 WHERE id = :id;",
    "think": "\\sleep 2 ms",
}

# What each backend leaves when pgbench has done: the kernel's accounts of it.
ACCOUNTS = "SELECT string_to_array(pg_read_file('/proc/' || pid || '/schedstat'), ' ')::float8[] FROM pg_stat_activity"


def pgbench(server, *arguments):
    files = []
    for name, script in SCRIPTS.items():
        (path := sandbox() / f"{name}.pgbench").write_text(script + "\n")
        files += ["-f", path]
    return subprocess.Popen(["pgbench", "-h", server.data, "-n", *files, *arguments], stdout=subprocess.DEVNULL)


def active_ms(reader):
    """Core's own count, which a backend hands in at the latest when it ends."""
    wait_until(lambda: not reader.run("SELECT FROM pg_stat_activity WHERE application_name = 'pgbench'"))
    reader.run("SELECT pg_sleep(0.6)")
    return reader.value("SELECT active_time FROM pg_stat_database WHERE datname = 'postgres'")


@contextmanager
def on_cpus(one):
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cpus)} if one else cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, cpus)


def accounts(reader):
    """Returns milliseconds: the clients' on a CPU and queued, the history's running and in all, and the machine's."""
    rows = reader.run(f"{ACCOUNTS} WHERE application_name = 'pgbench'")
    history = History(reader)
    cpu, queued = (sum(row[0][i] for row in rows) / 1e6 for i in (0, 1))
    user, nice, system, _, _, _, _, stolen = map(int, Path("/proc/stat").read_text().split()[1:9])
    machine = 10 * (user + nice + system + stolen)
    return cpu, queued, history.total_ms - history.waited(""), history.total_ms, machine


def run_mixed_load(server, reader):
    """Returns what accounts() grew by."""
    with pgbench(server, "-c", "2", "-T", "20"):
        reader.run("SELECT pg_sleep(1)")
        first = accounts(reader)
        reader.run("SELECT pg_sleep(17)")
        return [b - a for a, b in zip(first, accounts(reader))]


@pytest.mark.parametrize("machine", ["as it is", "one CPU", "one CPU and no short slice"])
def test_total_is_the_active_time_and_running_the_cpu_time(machine):
    fake = {"FILTER": min(call_numbers(["sched_setattr"])), "FILTER_ERRNO": errno.EPERM} if "slice" in machine else None
    with on_cpus(machine != "as it is"), history_server("totals", DEFAULT_RATE, schema=TABLES, fake=fake) as server:
        with server.connect() as session:
            session.run("DROP DATABASE IF EXISTS aside")
            session.run("CREATE DATABASE aside")
        with server.connect(dbname="aside", options="-c pg_tsc_instr.history=off") as reader:
            reader.run("CREATE EXTENSION pg_tsc_instr")
            before = active_ms(reader)
            reader.run("SELECT pg_tsc_history_reset()")
            sums = [0] * 5
            for _ in range(3):  # a near miss may be chance, which more samples take away
                sums = [sum(pair) for pair in zip(sums, run_mixed_load(server, reader))]
                cpu, queued, running, total, everyone = sums
                active = active_ms(reader) - before
                history = History(reader)

                # On a quiet machine, pgbench and the worker are all that runs besides.
                tolerance = 0.2 if everyone > 1.3 * cpu else 0.05
                if history.total_ms == pytest.approx(active, rel=tolerance - 0.01):
                    break
    print(dict(active=active, history=history.total_ms, cpu=cpu, queued=queued, running=running, total=total))
    assert history.total_ms == pytest.approx(active, rel=tolerance)

    # A backend that waits for a CPU has no wait event, unless it has just been woken.
    assert cpu - tolerance * total <= running <= cpu + queued + tolerance * total


@pytest.mark.parametrize("protocol", ["simple", "extended", "prepared"])
def test_calls_agree_with_pg_stat_statements_also_after_the_backends_have_gone(cluster, reader, protocol):
    reader.run("SELECT pg_stat_statements_reset()")
    assert pgbench(cluster, "-M", protocol, "-c", "3", "-t", "300").wait() == 0
    assert pgbench(cluster, "-M", protocol, "--connect", "-c", "2", "-t", "40").wait() == 0
    theirs = reader.run("SELECT queryid, calls FROM pg_stat_statements WHERE query ~ 'numbers|tills|pg_sleep'")
    ours = {row.queryid: row.calls for row in top(reader)}
    assert len(theirs) == 3 and [(id, ours[id]) for id, _ in theirs] == theirs


def test_every_function_shows_the_same_time(reader, connect):
    connect().run("SELECT pg_sleep(0.3); DO 'BEGIN PERFORM sum(id) FROM numbers, generate_series(1, 50); END'")
    history = History(reader)
    stacks = [line.rsplit(" ", 1) for line, in reader.run("SELECT pg_tsc_history_stacks()")]
    stacks = [(stack, us) for stack, us in stacks if not stack.startswith(SERVER)]
    assert sum(int(us) for _, us in stacks) / 1000 == pytest.approx(history.total_ms, abs=0.01)
    assert 1000 * sum(row.seconds for row in top(reader)) == pytest.approx(history.total_ms, abs=len(history.rows))
    sleep = statement(reader, "SELECT pg_sleep")
    own = [line for line, in reader.run("SELECT pg_tsc_history_stacks(queryid => %s)", sleep.queryid)]
    assert all(line.startswith("SELECT pg_sleep") for line in own) and any(";Result;Timeout:PgSleep " in x for x in own)
    table = select(reader, f"pg_tsc_history({sleep.queryid})")
    known_to_ms = max(history.one("SELECT pg_sleep", "Plan", "Result").error_ms, 1)  # the table is rounded to that
    assert table[0].total_ms == pytest.approx(1000 * sleep.seconds, abs=known_to_ms) and table[0].calls == 1
    assert sum(row.percent for row in table) == pytest.approx(100, abs=0.5)
    node = history.one("SELECT pg_sleep", "Plan", "Result")
    assert 0 < node.error_ms < node.self_ms and node.first_seen < node.last_seen
    (info,) = select(reader, "pg_tsc_history_info()")
    assert info.samples > 20 and info.dealloc == 0 and 0 < info.used_bytes < info.memory_bytes == 64 * 2**20


def test_a_standby_keeps_its_own():
    with history_server("origin", schema=TABLES) as primary, reader_of(primary) as reader:
        with primary.connect() as db:
            db.run("SELECT pg_sleep(0.2) AS on_primary")
        wait_until((primary.data / NAME).exists)
        backup = [
            "pg_basebackup",
            "-h",
            str(primary.data),
            "-D",
            str(sandbox() / "clusters/replica"),
            "-R",
            "-c",
            "fast",
        ]
        subprocess.run(as_server_user(backup), check=True)
        assert not (sandbox() / "clusters/replica" / NAME).exists()
        (sandbox() / "clusters/replica/.s.PGSQL.5432.lock").unlink()
        with Cluster("replica", SETTINGS) as standby, reader_of(standby) as second, standby.connect() as db:
            assert db.value("SELECT pg_is_in_recovery()")
            db.run("SELECT nap(0.1, id) AS on_standby FROM tills")
            History(second).assert_slept(300, "Seq Scan on tills")
            reader.run("SELECT pg_tsc_history_reset(); SELECT pg_sleep(0.5)")
            assert History(reader).total_ms < 100, "a walsender that waits is idle"


@pytest.mark.parametrize("pause_s", [0, 0.0003])
def test_short_statements_get_their_time_if_the_client_shares_the_workers_cpu(pause_s):
    """
    The worker holds up the client, whose backend then goes idle. And it may wake along with a sleeping client. The many
    unused connections make a round longer than a statement.
    """
    cpus = os.sched_getaffinity(0)
    if len(cpus) < 2:
        pytest.skip("needs two CPUs")
    displaced = history_server("displaced", "max_connections = 3000")
    with displaced as server, reader_of(server) as reader, server.connect() as db, on_cpus(True):
        os.sched_setaffinity(worker_pid(reader), {max(cpus)})
        os.sched_setaffinity(db.pid, {min(cpus)})
        for _ in range(20):  # a miss may be chance, which more samples take away
            until = time.monotonic() + 2
            while time.monotonic() < until:
                db.run("SELECT count(*) FROM generate_series(1, 1500)")
                if pause_s:
                    time.sleep(pause_s)
            row = statement(reader, "SELECT count")
            ratio = 1000 * float(row.seconds) / (row.calls * float(row.ms_per_call))
            if 0.5 < ratio < 1.5:
                break
    assert 0.5 < ratio < 1.5
