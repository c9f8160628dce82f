"""The history survives, and no backend notices its troubles."""

import threading

import psycopg2
import pytest

from harness import Cluster
from histories import Clock, History, await_worker, client_sessions, history_server, reader_of, statement, timed, top
from plans import paused, wait_until, worker_pid
from profiles import running

FUNCTIONS = ["top()", "history(1)", "timeline()", "history_nodes()", "history_stacks()", "history_info()"]


def test_without_its_worker_it_warns_and_loses_only_samples():
    with history_server("no_worker") as server, reader_of(server) as reader, server.connect() as db:
        db.run("SELECT pg_sleep(0.2)")
        seconds = statement(reader, "SELECT pg_sleep").seconds
        reader.run("SELECT pg_terminate_backend(%s)", worker_pid(reader))
        wait_until(lambda: top(reader) and any("is not running" in notice for notice in reader.notices))
        for _ in range(50):
            db.run("SELECT pg_sleep(0.0)")
        await_worker(reader)
        db.run("SELECT pg_sleep(0.2)")
        row = statement(reader, "SELECT pg_sleep")
        assert row.calls == 52 and row.seconds > seconds + 0.1


def test_readers_that_are_cancelled_or_stopped_hold_nobody_up():
    with history_server("readers", "pg_tsc_instr.history_memory = 1MB") as server, reader_of(server) as reader:
        churn = "DO $$ BEGIN FOR i IN 1..1e8 LOOP EXECUTE 'SELECT 1 AS n' || i; END LOOP; END $$"
        rereading = "DO $$ BEGIN LOOP PERFORM FROM pg_tsc_history_nodes(), pg_tsc_history_info(); END LOOP; END $$"
        with server.connect(options="-c compute_query_id=off") as db, running(db, churn), server.connect() as slow:
            for delay in range(10):
                threading.Timer(0.02 * (delay + 1), slow.connection.cancel).start()
                with pytest.raises(psycopg2.errors.QueryCanceled):
                    slow.run(rereading)
            with running(slow, rereading), paused(slow.pid):
                folds = reader.value("SELECT dealloc FROM pg_tsc_history_info()")
                totals = []
                while reader.value("SELECT dealloc FROM pg_tsc_history_info()") < folds + 20:
                    totals.append(round(History(reader).total_ms))
        assert totals == sorted(totals)


@pytest.mark.parametrize("seconds", [-86400 * 400, -45, 86400 * 400])
def test_a_step_of_the_clock_neither_adds_time_nor_loses_any(seconds):
    clock = Clock("stepped")
    with history_server("stepped", fake=clock.fake) as server, reader_of(server) as reader, server.connect() as db:
        work = "SELECT count(*) FROM generate_series(1, 3000) a, generate_series(1, 3000) b"
        threading.Timer(0.1, clock.move, [seconds]).start()
        ms = timed(db, work) + timed(db, work)
        row = statement(reader, "SELECT count", "until => now() + '500 days'")
        assert row.calls == 2 and 1000 * row.seconds == pytest.approx(ms, rel=0.2)
        assert 0 < max(client_sessions(reader, "10s" if abs(seconds) < 60 else "10 days")) <= 1.02
        assert statement(reader, "SELECT count", "now() - interval '20s', now()").seconds > row.seconds / 4


@pytest.mark.parametrize(
    "setting, remedy",
    [
        ("shared_preload_libraries = ''", "Add pg_tsc_instr to shared_preload_libraries"),
        ("pg_tsc_instr.history_memory = 0", "history_memory above 0"),
    ],
)
def test_without_a_history_the_functions_say_what_to_set(setting, remedy):
    with Cluster("no_history", ["shared_preload_libraries = pg_tsc_instr", setting]) as server:
        with server.connect() as session:
            session.run("CREATE EXTENSION IF NOT EXISTS pg_tsc_instr")
            for function in [*FUNCTIONS, "history_reset()"]:
                with pytest.raises(psycopg2.errors.ObjectNotInPrerequisiteState, match=remedy):
                    session.run(f"SELECT * FROM pg_tsc_{function}")
            assert session.status()["history"].startswith("no: ")
            assert session.value("SELECT query_id FROM pg_stat_activity WHERE pid = pg_backend_pid()") is None
