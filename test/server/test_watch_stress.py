"""Watchers and watched under load: neither can hurt the other, and every reading adds up."""

import os
import random
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import psycopg2
import pytest

from harness import PARALLEL, sandbox
from plans import paused, wait_until
from profiles import LogTail, Profile, watchable_cluster

cluster = watchable_cluster(
    "pg_tsc_instr.sample_interval = 0.1",
    "pg_tsc_instr.log_min_duration = 100",
    "pg_tsc_instr.watch_memory = 16kB",
    schema="""
    CREATE TABLE numbers AS SELECT generate_series(1, 20000) AS n;
    CREATE TABLE parent (id int PRIMARY KEY);
    CREATE TABLE child (id int REFERENCES parent ON DELETE CASCADE);
    CREATE PROCEDURE churn() LANGUAGE plpgsql AS $$ BEGIN
        FOR i IN 1..150 LOOP
            BEGIN
                EXECUTE format('SELECT 1 / (a - %s) FROM dims', i % 20 + i / 20 * 100);
            EXCEPTION WHEN division_by_zero THEN END;
            IF i % 50 = 0 THEN COMMIT; END IF;
        END LOOP;
    END $$;
    ANALYZE numbers;
    """,
)

STRESS_SECONDS = float(os.environ.get("STRESS_SECONDS", 3))

WORK = [
    "SELECT 1",
    "CALL churn()",
    "SELECT count(*) FROM numbers a JOIN numbers b USING (n)",
    "EXPLAIN ANALYZE WITH c AS MATERIALIZED (TABLE numbers) SELECT FROM c x JOIN c y USING (n)",
    "SELECT sum(1 / (15000 - n)) FROM numbers",
    "SELECT pg_sleep(0.002), meddler_interruptions(1) FROM dims LIMIT 3",
    "BEGIN; DECLARE c CURSOR FOR TABLE numbers; MOVE 9000 c; SELECT 1; MOVE 9000 c; COMMIT",
    "BEGIN; INSERT INTO parent VALUES (1); INSERT INTO child VALUES (1); DELETE FROM parent; ROLLBACK",
    " UNION ALL ".join(["SELECT count(*) FROM dims"] * 150),
    "".join(f"SET LOCAL {name} = {value}; " for name, value in PARALLEL.items()) + "SELECT count(*) FROM numbers",
]

# A worker that starts after its leader was cancelled finds what they shared gone.
EXPECTED = "canceling|terminating|is not a PostgreSQL|division by zero|dynamic shared|no transaction in progress"


def repeat(cluster, name, stop, action):
    """Repeats an action through errors and lost connections. The server's log tells which those were."""
    while not stop.is_set():
        try:
            with cluster.connect(application_name=name) as session:
                while not stop.is_set():
                    try:
                        action(session)
                    except (psycopg2.errors.QueryCanceled, psycopg2.errors.DivisionByZero):
                        session.run("ROLLBACK")
        except psycopg2.Error:
            pass


def test_watchers_and_writers_under_fire(cluster, connect):
    killer, log, stop, readings = connect(), LogTail(cluster), Event(), []

    def write(session):
        session.run(f"SET pg_tsc_instr.mode = {random.choice(['auto', 'system', 'sampled'])}")
        session.run(random.choice(WORK))

    def watch(session):
        session.run("SELECT * FROM pg_tsc_activity()")
        for (pid,) in session.run("SELECT pid FROM pg_stat_activity WHERE application_name = 'writer'"):
            session.run(f"SELECT * FROM {random.choice(['pg_tsc_profile', 'pg_tsc_stacks'])}(%s)", pid)
            profile = Profile(session, pid)
            if profile.rows and not profile.all("Gather"):
                readings.append(len(profile.assert_adds_up().rows))

    victim = "FROM pg_stat_activity WHERE application_name IN ('writer', 'watcher') ORDER BY random() LIMIT 1"
    deadline = time.monotonic() + STRESS_SECONDS
    with ThreadPoolExecutor(6) as pool:
        roles = [("writer", write), ("watcher", watch)] * 3
        clients = [pool.submit(repeat, cluster, name, stop, action) for name, action in roles]
        try:
            while not any(client.done() for client in clients) and time.monotonic() < deadline + 60:
                if time.monotonic() > deadline and len(readings) > 100 and "terminating" in log.text():
                    break
                time.sleep(0.02)
                killer.run(f"SELECT pg_{'cancel' if random.random() < 0.8 else 'terminate'}_backend(pid) {victim}")
        finally:
            stop.set()
    for client in clients:
        client.result()

    assert len(readings) > 100 and max(readings) > 10
    complaints = re.findall(r"(?:ERROR|WARNING|FATAL|PANIC):.*|TRAP.*|terminated by signal.*", log.text())
    assert {line for line in complaints if not re.search(EXPECTED, line)} == set()


@pytest.fixture
def restless(cluster, connect):
    """The pid of a backend that does little but rewrite its slot: with a statement about apples, then pears."""
    script, observer = sandbox() / "restless.sql", connect()
    scans = [f"SELECT FROM generate_series(1, 1) {fruit}" for fruit in ("apples", "pears")]
    script.write_text("".join(" UNION ALL ".join([scan] * 20) + ";\n" for scan in scans))
    find = "SELECT pid FROM pg_stat_activity WHERE application_name = 'pgbench' AND query ~ 'UNION'"
    command = ["pgbench", "-n", "-h", cluster.data, "-Mprepared", "-T86400", "-f", script]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as pgbench:
        try:
            wait_until(lambda: observer.run(find))
            yield observer.value(find)
        finally:
            pgbench.terminate()
    wait_until(lambda: not observer.run(find))


def test_reading_never_mixes_two_statements(connect, restless):
    watcher, seen = connect(), set()
    watcher.run("SET client_min_messages = warning")
    readings = """SELECT DISTINCT fruits FROM generate_series(1, 1000) g, LATERAL (
        SELECT string_agg(DISTINCT coalesce(substring(label, ' (apples|pears)(?: UNION|$)'), label), ',') AS fruits
        FROM pg_tsc_profile_nodes(%s + 0 * g)
        WHERE label !~ '^(Append|Start-up|Planning|Sending rows|Parsing and locks|Commit)$'
    ) reading WHERE fruits IS NOT NULL"""
    deadline = time.monotonic() + STRESS_SECONDS / 3
    while time.monotonic() < deadline or (len(seen) < 2 and time.monotonic() < deadline + 60):
        seen |= {fruits for fruits, in watcher.run(readings, restless)}
    assert seen == {"apples", "pears"}


def test_watcher_does_not_wait_for_a_backend_that_is_frozen(connect, restless):
    """Tries until a stop catches the backend halfway through a change, which most runs achieve."""
    watcher = connect(options="-c statement_timeout=20s")
    Profile(watcher, restless)
    for _ in range(1000):
        watcher.notices.clear()
        with paused(restless):
            profile = Profile(watcher, restless)
        if profile.rows:
            profile.assert_adds_up()
        elif "kept changing" in watcher.notices[0]:
            break
        time.sleep(0.0005)
