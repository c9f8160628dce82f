"""Watchers and watched under load: neither can hurt the other, and every reading adds up."""

import os
import random
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import psycopg2

from harness import PARALLEL
from profiles import LogTail, Profile, running, watch_until, watchable_cluster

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
    deadline = time.monotonic() + float(os.environ.get("STRESS_SECONDS", 3))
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


def test_watcher_does_not_wait_for_a_backend_that_is_frozen(connect):
    """The backend does little but write to its slot, so some stops catch it halfway."""
    session, watcher = connect(), connect(options="-c statement_timeout=20s")
    with running(session, "DO $$ BEGIN FOR i IN 1..2e9 LOOP EXECUTE 'SELECT ' || i; END LOOP; END $$"):
        watch_until(watcher, session.pid, lambda profile: len(profile.rows) > 5)
        for _ in range(40):
            os.kill(session.pid, signal.SIGSTOP)
            try:
                profile = Profile(watcher, session.pid)
            finally:
                os.kill(session.pid, signal.SIGCONT)
            assert not profile.rows or profile.assert_adds_up()
            time.sleep(0.002)
