"""Sampled mode: when it samples, what the samples say, and how a sampled statement ends."""

import time
from concurrent.futures import ThreadPoolExecutor

import psycopg2
import pytest

from harness import find, total_ms
from plans import assert_sampled, assert_slept, assert_sound, assert_within
from plans import log_plans, logged_plans, threads, wait_for_event, wait_until

COUNT = "SELECT count(*) FROM big"


@pytest.fixture
def db(db):
    db.set_mode("sampled")
    return db


def test_short_queries_need_no_sampler(db):
    log_plans(db)
    db.run("SELECT count(*) FROM dims")
    assert total_ms(find(logged_plans(db, "dims")[0], "dims")) > 0
    assert threads(db.pid) == []
    assert db.status()["last_query_samples"] == "0"


def test_long_queries_are_sampled(db):
    assert_sound(db.explain(COUNT))
    assert_sampled(db)


def test_hot_nodes_stop_reading_the_counter(machine):
    session = machine(options="-c pg_tsc_instr.mode=sampled")
    session.explain("SELECT count(*) FROM facts a, facts b WHERE a.id <= 100")
    assert session.value("SELECT scripted_reads()") < 200000


def test_samples_without_a_counter(machine):
    session = machine("no_counter", "-c pg_tsc_instr.mode=sampled")
    plan = session.explain("SELECT count(*) FROM facts a, facts b WHERE a.id <= 50")
    assert_sound(plan)
    assert int(session.status()["last_query_samples"]) > 0
    assert session.value("SELECT scripted_reads()") == 0


def test_nested_queries_sample(db):
    db.run(f"CREATE FUNCTION pg_temp.inner_count() RETURNS bigint LANGUAGE plpgsql AS 'BEGIN RETURN ({COUNT}); END'")
    log_plans(db)
    plan = db.explain("SELECT count(*) FROM facts WHERE id % 9000 <> 0 OR pg_temp.inner_count() > 0")
    inner = logged_plans(db, COUNT)
    assert len(inner) == 2
    for nested in (plan, *inner):
        assert_sound(nested)
    assert_slept(find(plan, "facts"), sum(nested["Execution Time"] for nested in inner))


def test_inner_statement_leaves_the_rate_alone(db):
    db.run(
        "CREATE FUNCTION pg_temp.hasty() RETURNS bigint LANGUAGE plpgsql SET pg_tsc_instr.sample_interval = 0.1"
        " AS 'BEGIN RETURN (SELECT count(*) FROM facts); END'"
    )
    db.run("SET pg_tsc_instr.sample_interval = 5")
    log_plans(db)
    db.run("SELECT count(*) FROM big WHERE CASE id WHEN 500000 THEN pg_temp.hasty() > 0 ELSE id % 3 >= 0 END")
    (outer,), (inner,) = logged_plans(db, "FROM big"), logged_plans(db, "FROM facts")
    allowed = outer["Execution Time"] / 5 + inner["Execution Time"] / 0.1 + 3
    assert 0 < int(db.status()["last_query_samples"]) <= allowed


def test_one_slow_row_among_a_million(db):
    db.run("SET pg_tsc_instr.sample_interval = 1")
    plan = db.explain("SELECT count(*) FROM (SELECT * FROM big OFFSET 0) s WHERE id <> 700000 OR nap(0.3)")
    assert total_ms(find(plan, "s")) - total_ms(find(plan, "big")) >= 270


@pytest.mark.parametrize("interval", [0.1, 1, 5])
def test_estimates_fit_the_exact_times_around_them(db, interval):
    """Nearly all of each caller's time is its callee's, so raw estimates would often exceed it."""
    db.set({"pg_tsc_instr.sample_interval": interval, "enable_mergejoin": "off", "enable_nestloop": "off"})
    costly = "SELECT id FROM facts WHERE md5(md5(note)) > ''"
    for _ in range(5):
        assert_sound(db.explain(f"SELECT count(*) FROM dims LEFT JOIN ({costly} OFFSET 0) s USING (id)"))
        assert_sound(db.explain(f"SELECT count(*) FROM big JOIN ({costly} OFFSET 0) s USING (id) WHERE id < 9e4"))
        plan = db.explain(f"SELECT * FROM generate_series(1, 2) g WHERE g + 30000 NOT IN ({costly})")
        assert_within(find(plan, "facts"), plan["Plan"])


def test_hot_parent_covers_its_exact_children(db):
    db.set({"pg_tsc_instr.sample_interval": 5, "enable_indexscan": "off"})
    inner = "SELECT * FROM facts WHERE a = g % 100 OR b = 50 LIMIT 1"
    for _ in range(5):
        assert_sound(db.explain(f"SELECT count(*) FROM generate_series(1, 3000) g, LATERAL ({inner}) s"))


def test_errors_end_the_request_for_samples(db):
    log_plans(db)
    for execute in (db.explain, db.run, db.explain):
        with pytest.raises(psycopg2.errors.DivisionByZero):
            execute("SELECT sum(1 / (99999 - id)) FROM big")
    wait_until(lambda: threads(db.pid) == [])


def test_statement_timeout(db):
    db.run("SET statement_timeout = '500ms'")
    with pytest.raises(psycopg2.errors.QueryCanceled):
        db.explain("SELECT count(*) FROM big a, big b")
    db.run("RESET statement_timeout")
    assert_sound(db.explain(COUNT))
    assert_sampled(db)


def test_lock_timeout(db, connect):
    holder = connect()
    holder.run("SELECT pg_advisory_lock(1)")
    db.run("SET lock_timeout = '100ms'")
    began = time.monotonic()
    with pytest.raises(psycopg2.errors.LockNotAvailable):
        db.explain("SELECT count(*) FROM big WHERE id <> 500000 OR pg_advisory_lock(1) IS NULL")
    assert time.monotonic() - began >= 0.1


def test_cancel_and_terminate(db, connect):
    for function, error in (("cancel", psycopg2.errors.QueryCanceled), ("terminate", psycopg2.OperationalError)):
        with ThreadPoolExecutor() as pool:
            query = pool.submit(db.explain, "SELECT count(*) FROM big WHERE id <> 500000 OR nap(600)")
            wait_for_event(connect(), db, "PgSleep")
            connect().run(f"SELECT pg_{function}_backend(%s)", db.pid)
        assert isinstance(query.exception(), error)


def test_copy_program(db, cluster):
    log_plans(db)
    db.run("COPY (SELECT * FROM big) TO PROGRAM 'sleep 0.1; wc -l >lines'")
    assert (cluster.data / "lines").read_text().strip() == "1000000"


def test_postgres_fdw(db):
    sql = "SELECT count(*), sum(r.id) FROM (TABLE remote0 UNION ALL TABLE remote1) r, dims"
    expected = db.run(sql)
    log_plans(db)
    assert db.run(sql) == expected


def test_hot_node_has_the_time_of_inner_calls_that_failed(db):
    """The first call of a Bitmap Heap Scan is exact even in a hot statement, and here it never returns."""
    db.run(
        """CREATE FUNCTION pg_temp.try(n int) RETURNS bool LANGUAGE plpgsql AS $$ BEGIN
            PERFORM FROM facts WHERE a = 1 AND 1 / (NOT meddler_spin(100, 0, b))::int = n; RETURN true;
        EXCEPTION WHEN division_by_zero THEN RETURN true; END $$
        SET enable_indexscan = off SET enable_seqscan = off SET plan_cache_mode = force_generic_plan"""
    )
    plan = db.explain("SELECT count(*) FROM generate_series(1, 4000) g WHERE pg_temp.try(g)")
    assert_sampled(db)
    assert total_ms(find(plan, "g")) >= 0.9 * total_ms(plan["Plan"]) >= 0.9 * 400


def test_a_slow_shutdown_is_not_counted_twice(db):
    """Core times it, as it does a Gather's wait for its workers. Often no sample falls into it."""
    db.set({"pg_tsc_instr.mode": "sampled", "pg_tsc_instr.sample_interval": 20})
    db.set({"custom_scan.enabled": "on", "custom_scan.shutdown_ms": 10})
    for _ in range(15):
        assert_sound(db.explain("SELECT FROM big UNION ALL SELECT FROM big"))
