"""The sampler's two hosts, and what becomes of a statement when it has neither."""

import errno
import signal
import time

import pytest

from harness import Cluster, find
from plans import (
    assert_exact,
    assert_sampled,
    assert_slept,
    assert_sound,
    estimate_notices,
    paused,
    process_status,
    threads,
)
from plans import wait_for_event, wait_until, worker_pid
from profiles import last_profile, note, running
from test_filters import call_numbers, filtered

COUNT = "SELECT count(*) FROM (SELECT generate_series(1, 1000000)) s"
PRELOAD = "shared_preload_libraries = pg_tsc_instr"


def explain_count(session):
    plan = session.explain(COUNT)
    assert_sound(plan)
    assert find(plan, "ProjectSet")["Actual Rows"] == 1000000


def wakeups(thread):
    return int(process_status(thread, "voluntary_ctxt_switches"))


@pytest.fixture
def server(request):
    with Cluster(request.node.originalname, [PRELOAD]) as cluster, cluster.connect() as session:
        session.run("CREATE EXTENSION IF NOT EXISTS pg_tsc_instr")
        wait_until(lambda: worker_pid(session))
        yield cluster


def test_thread_takes_no_signal_and_ends_when_idle(connect):
    session = connect()
    assert threads(session.pid) == [] and "thread" in session.status()["sampler"]
    for _ in range(2):
        explain_count(session)
        assert_sampled(session)
        (thread,) = threads(session.pid)
        blocked = int(process_status(thread, "SigBlk"), 16)
        assert all(blocked >> (number - 1) & 1 for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})
        wait_until(lambda: threads(session.pid) == [])


def test_descriptor_table_has_grown_before_the_thread_starts(connect):
    session = connect()
    before = int(process_status(session.pid, "FDSize"))
    explain_count(session)
    assert before < 900 < int(process_status(session.pid, "FDSize"))


def test_worker_samples_and_sleeps_when_nobody_asks(server):
    with server.connect() as session:
        explain_count(session)
        assert_sampled(session)
        assert threads(session.pid) == []
        worker = worker_pid(session)
        assert (
            session.value("SELECT backend_type FROM pg_stat_activity WHERE pid = %s", worker) == "pg_tsc_instr sampler"
        )

        def is_asleep():
            before = wakeups(*threads(worker))
            time.sleep(0.3)
            return wakeups(*threads(worker)) - before <= 1

        wait_until(is_asleep)
        explain_count(session)
        assert_sampled(session)


def test_no_thread_to_be_had(connect):
    session = connect()
    session.run("SELECT meddler_forbid_threads()")
    for _ in range(2):
        plan = session.explain("SELECT count(*) FROM big WHERE id <> 900000 OR nap(0.05)")
        assert_slept(find(plan, "big"), 50)
        assert_exact(session)
        status = session.status()
        assert all("no thread could be started" in status[name] for name in ("why_exact", "reason", "sampler"))
    assert estimate_notices(session) == [] and "no waits" in note(session)
    assert {(row.waits, row.error_ms) for row in last_profile(session).rows} == {(None, 0)}


def test_no_free_worker_slot():
    with Cluster("no_slot", [PRELOAD, "max_worker_processes = 0"]) as cluster, cluster.connect() as session:
        session.run("CREATE EXTENSION pg_tsc_instr")
        wait_until(lambda: "a thread" in session.status()["sampler"])
        explain_count(session)
        assert_sampled(session)
        assert len(threads(session.pid)) == 1


def test_worker_terminated_in_mid_query(server):
    """The scan is hot, and in a long call, when the sampler goes. The rest of that call is its own all the same."""
    with server.connect() as session, server.connect() as admin:
        admin.run("SELECT pg_advisory_lock(1)")
        inner = "SELECT generate_series(1, 2000000) g"
        step = "CASE g WHEN 1000000 THEN pg_advisory_lock(1) IS NOT NULL ELSE true END"
        with running(session, f"EXPLAIN (ANALYZE, FORMAT JSON) SELECT count(*) FROM ({inner}) s WHERE {step}") as query:
            wait_for_event(admin, session, "advisory")
            old = worker_pid(admin)
            assert admin.value("SELECT pg_terminate_backend(%s, 60000)", old)
            status = admin.status()
            time.sleep(0.3)
            admin.run("SELECT pg_advisory_unlock(1)")
            plan = query.result()[0][0][0]
        assert_sound(plan)
        assert_slept(find(plan, "s"), 300)
        assert find(plan, "s")["Actual Rows"] == 2000000 and len(estimate_notices(session)) == 1

        # On a slow machine, the worker may have been back in time.
        if "worker is not running" in status["sampler"] and session.status()["why_exact"]:
            assert "worker is not running" in session.status()["why_exact"] and "no waits" in note(session)

        wait_until(lambda: worker_pid(admin) not in (None, old))
        explain_count(session)
        assert_sampled(session)
        assert threads(session.pid) == []


def test_worker_terminated_while_nodes_are_hot(server):
    with server.connect() as session:
        worker = worker_pid(session)
        step = f"CASE g WHEN 1000000 THEN pg_terminate_backend({worker}) ELSE true END"
        assert_sound(session.explain(f"SELECT count(*) FROM (SELECT generate_series(1, 5000000) g) s WHERE {step}"))
        status = session.status()
        assert (status["last_query_mode"], last_profile(session).one("ProjectSet").rows) == ("sampled", 5000000)
        assert "worker is not running" in status["why_exact"] and "no waits" in note(session)


def test_samples_that_come_too_late_end_the_estimates(server):
    """The series is long enough for the sampler to be frozen many times, and the sequence cuts it short after that."""
    with server.connect() as session, server.connect() as admin:
        worker = worker_pid(admin)
        admin.run("CREATE SEQUENCE stop")
        rows = "SELECT generate_series(1, 2000000000) g"
        found = "CASE g % 100000 WHEN 0 THEN (SELECT is_called FROM stop WHERE g > 0) END"
        with running(session, f"EXPLAIN ANALYZE SELECT FROM ({rows}) s WHERE {found} LIMIT 1") as query:
            wait_until(lambda: admin.run("SELECT 1 FROM pg_tsc_profile_nodes(%s) WHERE error_ms > 0", session.pid))
            for _ in range(6):
                with paused(worker):
                    time.sleep(0.3)
                time.sleep(0.02)
            admin.run("SELECT nextval('stop')")
            query.result()
        assert "too late" in session.status()["why_exact"]
        assert last_profile(session).one("ProjectSet").error_ms > 100


@pytest.mark.parametrize("fake", [{}, {"FILTER_ERRNO": errno.EPERM}], ids=["killing", "failing"])
@pytest.mark.parametrize("settings", [[], ["max_worker_processes = 0"]], ids=["worker", "thread"])
def test_filter_that_forbids_the_short_slice(fake, settings):
    name = f"no_slice_{len(fake)}{len(settings)}"
    with filtered(name, call_numbers(["sched_setattr"]), *settings, **fake) as cluster, cluster.connect() as session:
        session.run("CREATE EXTENSION pg_tsc_instr")
        wait_until(lambda: not session.status()["sampler"].startswith("none"))
        explain_count(session)
        assert_sampled(session)
        assert "terminated by signal" not in cluster.log()
