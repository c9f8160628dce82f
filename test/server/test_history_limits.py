"""The history is bounded, and loses no time to that."""

import time

import psycopg2
import pytest

from histories import Clock, History, client_sessions, history_cluster, history_server, reader_of, statement, timed
from histories import top
from profiles import running, select

cluster = history_cluster(
    "pg_tsc_instr.history_memory = 1MB", "max_locks_per_transaction = 256", "max_stack_depth = 4MB"
)


def info(reader):
    (row,) = select(reader, "pg_tsc_history_info()")
    assert row.used_bytes <= row.memory_bytes
    return row


def assert_all_there(reader, ms):
    history = History(reader)
    assert 0.9 * ms - info(reader).late_ms <= history.total_ms <= 1.1 * ms + info(reader).late_ms
    return history


def test_distinct_statements_neither_grow_it_nor_push_out_a_costly_one():
    clock = Clock("distinct")
    settings = ["pg_tsc_instr.history_memory = 1MB"]
    with history_server("distinct", *settings, fake=clock.fake) as server, reader_of(server) as reader:
        with server.connect() as db, server.connect(options="-c compute_query_id=off") as flood:
            ms = timed(db, "SELECT pg_sleep(0.5) AS costly")
            for batch in range(100):
                columns = (f"1 AS n{batch}_{i}{', 1 AS some_column' * (i % 2 * 40)}" for i in range(1000))
                ms += timed(flood, ";".join(f"SELECT {column}" for column in columns))
            clock.jump(reader, 20)
            since = f"'{reader.value('SELECT now()')}'"
            ms += timed(db, "SELECT pg_sleep(0.5) AS late, 1")
        history = assert_all_there(reader, ms)
        assert info(reader).dealloc > 10 and history.one("other").self_ms > 0
        for name, window in (("costly", ""), ("late", since)):
            row = statement(reader, f"SELECT pg_sleep($1) AS {name}", window)
            assert row.seconds > 0.4 and row.calls == 1 and row.chiefly.startswith("Result: Timeout:PgSleep")


def test_a_long_statement_keeps_its_rows_while_those_within_it_go_round(reader, connect):
    block = """DO $$ BEGIN FOR i IN 1..30000 LOOP
        EXECUTE format('UNLISTEN %I', repeat('x', i % 50) || ' ' || i);
        IF i % 1000 = 1 THEN PERFORM pg_sleep(0.02); PERFORM pg_tsc_history_info(); END IF;
    END LOOP; END $$"""
    history = assert_all_there(reader, timed(connect(), block))
    history.assert_slept(600, "DO", "inline_code_block", "line 3: PERFORM", "SELECT pg_sleep", "Plan", "Result")
    assert history.one("line 3: PERFORM", "SELECT pg_sleep").calls == 30
    assert statement(reader, "DO").calls == 1 and history.one("inline_code_block").total_ms > 0.9 * history.total_ms


def test_five_thousand_partitions(cluster, connect):
    db = connect()
    db.run("CREATE TABLE wide (id int) PARTITION BY RANGE (id)")
    for low in range(0, 5000, 100):
        db.run(f"CREATE TABLE w{low} PARTITION OF wide FOR VALUES FROM ({low}) TO ({low + 100}) PARTITION BY LIST (id)")
        db.run(";".join(f"CREATE TABLE p{i} PARTITION OF w{low} FOR VALUES IN ({i})" for i in range(low, low + 100)))
    db.run("INSERT INTO wide SELECT generate_series(0, 4999, 100)")
    with reader_of(cluster) as reader:
        history = assert_all_there(reader, timed(db, "SELECT count(*) FROM wide WHERE nap(0.02, id) IS NOT NULL"))
    history.assert_slept(1000, "Aggregate", "Seq Scan on wide")
    assert len(history.rows) < 20


def test_a_plan_with_more_nodes_than_rows(reader, connect):
    parts = " UNION ALL ".join(f"SELECT nap({0.3 * (i == 399)}, g) FROM generate_series(1, 1) g" for i in range(400))
    connect().run(parts)
    History(reader).assert_slept(300, "Plan", "Beyond the history's limits")
    assert len(top(reader)[0].query) < 2048 and "..." in top(reader)[0].query[500:1500]


@pytest.mark.parametrize("language", ["plpgsql", "sql"])
def test_recursion_a_thousand_deep(cluster, connect, language):
    db = connect()
    choice = f"CASE WHEN n = 0 THEN nap(0.5, 0) ELSE deep_{language}(n - 1) END"
    body = f"SELECT {choice}" if language == "sql" else f"BEGIN RETURN (SELECT {choice}); END"
    db.run(f"CREATE FUNCTION deep_{language}(n int) RETURNS bool STRICT LANGUAGE {language} AS '{body}'")
    with reader_of(cluster) as reader:
        history = assert_all_there(reader, timed(db, f"SELECT deep_{language}(1000)"))
        history.assert_slept(500, "Beyond the history's limits")
        reader.run("SELECT pg_tsc_history_reset()")
        db.run("SELECT pg_sleep(0.2)")
        assert History(reader).one("Result").path == ["SELECT pg_sleep($1)", "Plan", "Result"]


def test_thirty_days_of_steps_fit():
    clock = Clock("month")
    settings = ["pg_tsc_instr.history_memory = 1MB", "pg_tsc_instr.history_interval = 1ms"]
    with history_server("month", *settings, fake=clock.fake) as server, reader_of(server) as reader:
        sessions = [server.connect(options="-c compute_query_id=off") for _ in range(2)]
        start, began = reader.value("SELECT now()"), time.monotonic()
        churn = "DO $$ BEGIN FOR i IN 1..1e8 LOOP EXECUTE 'SELECT pg_sleep(0.001) AS n' || i % 9; END LOOP; END $$"
        with running(sessions[0], "SELECT pg_sleep(1e8) AS steady"), running(sessions[1], churn):
            for seconds in [360] * 7200 + [10] * 360:
                # Steps are widened only when there are thousands, so a slow worker must not skip many.
                clock.move(seconds)
                samples = info(reader).samples
                while info(reader).samples == samples:
                    time.sleep(0.0005)
        ms = 1000 * (time.monotonic() - began)
        assert_all_there(reader, 2 * ms)
        assert reader.value("SELECT oldest <= %s FROM pg_tsc_history_info()", start)
        assert statement(reader, "SELECT pg_sleep($1) AS steady").seconds > 0

        days = client_sessions(reader, "1 day")
        assert len(days) >= 30 and all(1.5 < sessions <= 2.02 for sessions in days[1:-1])
        reader.notices.clear()
        assert len(select(reader, "pg_tsc_timeline(now() - interval '1 hour', step => '10s')")) >= 360
        assert not reader.notices
        top(reader, f"'{start}'::timestamptz + '25 hours', '{start}'::timestamptz + '25 hours 7 min'")
        assert "coarser steps" in reader.notices[0]
        assert len(select(reader, "pg_tsc_timeline()")) <= 41


@pytest.mark.parametrize(
    "call, remedy",
    [
        ("pg_tsc_top(now(), now() - interval '1s')", "earlier time first"),
        ("pg_tsc_history(1, now(), '-infinity')", "earlier time first"),
        ("pg_tsc_history_nodes('infinity', now())", "earlier time first"),
        ("pg_tsc_history_stacks(now(), '2000-01-01')", "earlier time first"),
        ("pg_tsc_timeline(now(), '2000-01-01')", "earlier time first"),
        ("pg_tsc_timeline('2000-01-01', NULL, '10s')", "longer step"),
        *(
            (f"pg_tsc_timeline(step => '{step}')", "multiple of 10")
            for step in ("1ms", "0", "-1h", "15s", "9999 years")
        ),
    ],
)
def test_bad_windows_and_steps_get_the_remedy(reader, call, remedy):
    with pytest.raises(psycopg2.errors.InvalidParameterValue, match=remedy):
        reader.run(f"SELECT * FROM {call}")


@pytest.mark.parametrize("window", ["'-infinity', 'infinity'", "'4000-01-01 BC', '290000-01-01'"])
def test_the_widest_windows_work(reader, connect, window):
    connect().run("SELECT pg_sleep(0.1)")
    assert top(reader, window)[0].query == "SELECT pg_sleep($1)"
    assert 1 <= len(select(reader, f"pg_tsc_timeline({window})")) <= 40
    assert top(reader, "'infinity', 'infinity'") == select(reader, "pg_tsc_timeline(NULL, '2001-01-01')") == []
