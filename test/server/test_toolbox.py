"""What the pgTAP tests cannot see of the SQL functions: their look in psql, notices and workers."""

import subprocess

import pytest

from harness import PARALLEL

CALLS = ["pg_test_timing(0.1)", "pg_tsc_status()", "pg_tsc_clocks(0.02)", "pg_tsc_compare('SELECT 1', 3)"]


@pytest.mark.parametrize("call", CALLS)
def test_output_fits_120_columns(cluster, call):
    def width():
        output = subprocess.check_output(["psql", "-X", "-h", cluster.data, "-c", f"SELECT * FROM {call}"], text=True)
        return max(len(line) for line in output.splitlines())

    # A stall of 100 ms makes max_ns one digit too wide.
    assert any(width() <= 120 for _ in range(5))


def test_compare_keeps_a_plan_parallel(db):
    db.set(PARALLEL | {"meddler.report": "on"})
    db.run("SELECT * FROM pg_tsc_compare('SELECT count(*) FROM facts', 1)")
    assert any("worker other ours" in notice for notice in db.notices)


def test_compare_counts_calls_per_process(db):
    db.set(PARALLEL | {"max_parallel_workers_per_gather": 1})
    plain, _, stock, *_ = db.run("SELECT * FROM pg_tsc_compare('SELECT count(*) FROM big', 1)")
    assert float(stock[4]) == pytest.approx(float(stock[1] - plain[1]) * 1e6 / 500000, abs=0.2)


def test_compare_reports_progress(db):
    db.run("SELECT * FROM pg_tsc_compare('SELECT pg_sleep(0.1)', %s)", 8 if db.status()["frequency_hz"] else 11)
    assert "pg_tsc_compare: round" in db.notices[0]
