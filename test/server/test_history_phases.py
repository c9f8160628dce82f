"""The phases of VACUUM, ANALYZE, CREATE INDEX and CLUSTER are rows, in the words of core's own views."""

import time

import pytest

from histories import History, history_cluster
from plans import wait_until
from profiles import running, watch_until

cluster = history_cluster(
    schema="""
    CREATE FUNCTION held(float8) RETURNS void IMMUTABLE PARALLEL SAFE LANGUAGE internal AS 'pg_sleep';
    CREATE TABLE few (id int, seconds float8); INSERT INTO few SELECT generate_series(1, 10), 0.03;
    CREATE TABLE indexed AS TABLE few; CREATE INDEX slow ON indexed ((held(seconds) IS NULL));
    CREATE TABLE many WITH (fillfactor = 10) AS SELECT generate_series(1, 3000) AS id;""",
)

SLOW = "((held(seconds) IS NULL))"


@pytest.mark.parametrize(
    "sql, view, phase",
    [
        (f"CREATE INDEX ON few {SLOW}", "create_index", "building index: scanning table"),
        ("CREATE INDEX ON few USING hash (((held(seconds) IS NULL)::int))", "create_index", "building index"),
        ("ANALYZE indexed", "analyze", "computing statistics"),
        ("VACUUM FULL indexed", "cluster", "rebuilding index"),
    ],
)
def test_a_sleep_lands_in_the_phase_that_core_shows(reader, connect, sql, view, phase):
    db = connect()
    with running(db, sql) as statement:
        wait_until(
            lambda: statement.done() or reader.run(f"SELECT FROM pg_stat_progress_{view} WHERE phase = %s", phase)
        )
        assert not statement.done()
        statement.result()
    History(reader).assert_slept(300, sql[:12], phase)


def test_a_query_in_an_index_s_function_has_no_phase(reader, connect):
    db = connect()
    db.run(
        """CREATE FUNCTION asks(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql
        AS 'BEGIN FOR i IN 1..150 LOOP PERFORM n; END LOOP; RETURN n; END'"""
    )
    for _ in range(4):
        db.run("CREATE INDEX asking ON many (asks(id)); DROP INDEX asking")
    history = History(reader)
    assert history.one("line 1: PERFORM", "SELECT n").total_ms > 0
    assert all(row.above.parent is None for row in history.all("building index")), history


def test_a_wait_for_old_snapshots_has_its_blocker(reader, connect):
    holder, db = connect(), connect()
    holder.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    with running(db, "CREATE INDEX CONCURRENTLY ON many (id)") as statement:
        wait_until(lambda: History(reader).all("CREATE INDEX", "waiting for old snapshots", "Blocked by idle"))
        holder.run("ROLLBACK")
        statement.result()


@pytest.mark.parametrize("profile", ["explain", "all"])
def test_a_watcher_sees_the_phase_of_a_throttled_vacuum(reader, connect, profile):
    db = connect(options=f"-c vacuum_cost_delay=50 -c vacuum_cost_limit=1 -c pg_tsc_instr.profile={profile}")
    with running(db, "VACUUM (DISABLE_PAGE_SKIPPING) many"):
        watch_until(reader, db.pid, lambda seen: any(row.label == "scanning heap" for row in seen.rows))
        time.sleep(0.3)
    history = History(reader)
    assert history.one("VACUUM", "scanning heap").waits["Timeout:VacuumDelay"] > 0.9 * history.waited("Timeout") > 100
