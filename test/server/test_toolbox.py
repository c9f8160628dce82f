"""What the pgTAP tests cannot see of the SQL functions: their look in psql, notices and workers."""

import re
import subprocess

import psycopg2
import pytest

from harness import AUTO_EXPLAIN, PARALLEL

CALLS = ["pg_test_timing(0.1)", "pg_tsc_status()", "pg_tsc_clocks(0.02)", "pg_tsc_compare('SELECT 1', 3)"]


def compare_when_quiet(session, arguments):
    for _ in range(5):
        rows = session.run(f"SELECT * FROM pg_tsc_compare({arguments})")
        if rows[0][2] is not None:
            return rows
    pytest.skip("the machine is too busy")


def hint_of(session, sql):
    with pytest.raises(psycopg2.Error) as caught:
        session.run(sql)
    return caught.value.diag.message_hint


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
    plain, _, stock, *_ = compare_when_quiet(db, "'SELECT count(*) FROM big', 1")
    assert float(stock[4]) == pytest.approx(float(max(stock[1] - plain[1], 0)) * 1e6 / 500000, abs=0.2)


def test_compare_reports_progress(db):
    db.run("SELECT * FROM pg_tsc_compare('SELECT pg_sleep(0.1)', %s)", 7 if db.status()["frequency_hz"] else 10)
    assert "pg_tsc_compare: round" in db.notices[0]


def test_compare_says_what_log_timing_would_cost(db):
    rows = compare_when_quiet(db, "'SELECT count(*) FROM facts', 5")
    slowdowns = {mode: slowdown for mode, _, slowdown, *_ in rows}
    closing = db.notices[-1]
    assert re.match(r"NOTICE:  auto_explain.log_timing would add .* with pg_tsc_instr, .* without\n", closing)
    expected = [max(100 * float(slowdowns[mode] - 1), 0) for mode in ("auto", "off", "timing_off")]
    assert [int(percent) for percent in re.findall(r"(\d+)%", closing)] == pytest.approx(expected, abs=1.01)
    assert max(len(line) for line in closing.splitlines()) <= 120


def test_compare_runs_auto_in_mode_auto(db):
    db.set_mode("system")
    query = "SELECT pg_sleep(0.03) WHERE current_setting('pg_tsc_instr.mode') = 'auto'"
    assert db.value("SELECT median_ms FROM pg_tsc_compare(%s, 1) WHERE mode = 'auto'", query) >= 30


def test_compare_gives_no_figures_that_contradict_each_other(db):
    """The runs in mode system are far faster than the plain ones, which instruments cannot bring about."""
    query = "SELECT pg_sleep(CASE current_setting('pg_tsc_instr.mode') WHEN 'system' THEN 0.03 ELSE 0.06 END)"
    rows = db.run("SELECT slowdown, ns_per_call, bar FROM pg_tsc_compare(%s, 1) WHERE median_ms > 0", query)
    assert set(rows) in [{(None, None, f"too {why} to tell")} for why in ("unsteady", "busy")]
    assert "to tell what timing would cost" in db.notices[-1]


def test_hint_about_auto_explain_can_be_followed(cluster, db):
    compare = "SELECT * FROM pg_tsc_compare('SELECT 1', 1)"
    db.run("CREATE ROLE hinted LOGIN; ALTER ROLE hinted SET session_preload_libraries = auto_explain")
    for name, value in AUTO_EXPLAIN.items():
        db.run(f"ALTER ROLE hinted SET {name} = %s", value)
    with cluster.connect(user="hinted") as session:
        request, statement = hint_of(session, compare).split("\n")
    assert request.startswith("Ask a superuser")
    db.run(statement)
    with cluster.connect(user="hinted") as session:
        session.run(compare)

    db.set(AUTO_EXPLAIN)
    db.run(re.match("Run (SET .*), and", hint_of(db, compare))[1])
    db.run(compare)


def test_hint_about_writes_can_be_followed(db):
    compare = "SELECT pg_tsc_compare('DELETE FROM target', 1)"
    assert hint_of(db, compare).startswith("Pass allow_writes")
    db.run("SET default_transaction_read_only = on")
    assert "read-write transaction" in hint_of(db, compare)
