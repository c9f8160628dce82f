"""Verdicts on a busy machine, which is when people ask for them."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest


@contextmanager
def crowded(session):
    """Makes the backend share one CPU with eight busy loops, which end by themselves if this process dies."""
    cpu = {max(os.sched_getaffinity(session.pid))}
    os.sched_setaffinity(session.pid, cpu)
    loop = ["bash", "-c", "while ((SECONDS < 30)); do :; done"]

    # A session each, as backends have, or the scheduler may treat them as one.
    loops = [subprocess.Popen(loop, start_new_session=True) for _ in range(8)]
    try:
        for process in loops:
            os.sched_setaffinity(process.pid, cpu)
        yield
    finally:
        for process in loops:
            process.kill()
            process.wait()


def test_a_clock_is_not_charged_for_time_off_the_cpu(db):
    with crowded(db):
        clocks = db.run("SELECT loop_ns, p50_ns, verdict FROM pg_tsc_clocks(0.15) WHERE clock IN ('system', 'syscall')")
        read_ns = float(db.status()["read_ns"])
    for loop_ns, p50_ns, verdict in clocks:
        assert p50_ns / 3 < loop_ns < 3 * p50_ns
        assert verdict == "good" or p50_ns > 50
    assert read_ns < 3 * clocks[0][1]


def test_compare_says_that_the_machine_is_too_busy(db):
    if not Path("/proc/self/schedstat").exists():
        pytest.skip("the kernel keeps no account of waiting for a CPU")
    with crowded(db):
        rows = db.run("SELECT * FROM pg_tsc_compare('SELECT count(*) FROM (TABLE big LIMIT 200000) s', 1)")
    assert {row[2:] for row in rows if row[1]} == {(None, None, None, "too busy to tell")}
    assert "the machine is too busy to tell" in db.notices[-1]


def test_a_query_that_sleeps_is_no_sign_of_load(db):
    bars = (db.value("SELECT bar FROM pg_tsc_compare('SELECT pg_sleep(0.05)', 3)") for _ in range(5))
    assert any(bar.startswith("#") for bar in bars)
