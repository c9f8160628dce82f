"""The history stays right after errors that bring no abort, and where statements only look alike."""

import re

import psycopg2
import pytest

from harness import PARALLEL
from histories import History, history_cluster, statement, top
from plans import paused, wait_until, worker_pid
from profiles import running, waiting, watch_until

cluster = history_cluster(
    schema=f"""
    CREATE ROLE alice LOGIN;
    CREATE TABLE few AS SELECT generate_series(1, 10) AS id;
    CREATE TABLE a (); CREATE TABLE b ();
    CREATE FUNCTION small() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''no''; END';
    CREATE FUNCTION big() RETURNS trigger LANGUAGE plpgsql AS
        'DECLARE x int; BEGIN {'x := 1;' * 3000} RETURN NULL; END';
    CREATE CONSTRAINT TRIGGER t AFTER INSERT ON a INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION small();
    CREATE CONSTRAINT TRIGGER t AFTER INSERT ON b INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION big();
    CREATE FUNCTION definer(int) RETURNS int SECURITY DEFINER LANGUAGE plpgsql AS
        'BEGIN PERFORM pg_sleep(0.3); RETURN 1; END'"""
)


def test_failed_commits_that_a_procedure_catches(reader, connect):
    db = connect()
    if not db.run("SELECT FROM pg_available_extensions WHERE name = 'plperl'"):
        pytest.skip("needs PL/Perl")
    db.run(
        """CREATE EXTENSION plperl; CREATE PROCEDURE stubborn() LANGUAGE plperl AS $$
        for my $table (('a') x 60, 'b') { spi_exec_query("INSERT INTO $table DEFAULT VALUES"); eval { spi_commit() } }
        spi_exec_query('SELECT pg_sleep(0.3)') $$"""
    )
    db.run("CALL stubborn()")
    db.run("DISCARD ALL")
    History(reader).assert_slept(300, "CALL stubborn()", "SELECT pg_sleep", "Plan", "Result")


def test_an_error_in_a_failed_transaction(reader, connect):
    db = connect()
    db.run("BEGIN")
    for sql in ("SELECT 1 / 0", "ROLLBACK TO nowhere"):
        with pytest.raises(psycopg2.Error):
            db.run(sql)
    reader.run("SELECT pg_sleep(0.3)")
    db.run("ROLLBACK")
    db.run("SELECT pg_sleep(0.3)")
    history = History(reader)
    assert history.one("SELECT pg_sleep", "Plan").above.parent is None and history.waited("Client") < 100


def test_a_parallel_query_with_other_constants(reader, connect):
    db = connect()
    db.set(PARALLEL | {"parallel_leader_participation": "off"})
    for id in (1, 2, 3):
        db.run(f"SELECT count(*) FROM few WHERE CASE WHEN id = {id} THEN nap(0.2, id) END IS NULL")
    History(reader).assert_slept(600, "Parallel Seq Scan on few")


def test_a_watcher_without_a_profile_finds_the_workers_node(reader, connect):
    db = connect()
    db.set(PARALLEL | {"parallel_leader_participation": "off"})
    with running(db, "SELECT count(*) FROM few WHERE nap(60, id) IS NULL"):
        watch_until(reader, db.pid, lambda p: any(row.self_ms > 2000 for row in p.all("Parallel Seq Scan")))
        node, percent = max(reader.run("SELECT node, percent FROM pg_tsc_profile(%s)", db.pid), key=lambda row: row[1])
    assert "Parallel Seq Scan on few" in node and percent > 70


def test_a_watcher_without_a_profile_leaves_out_workers_outside_a_plan(reader, connect):
    db = connect()
    db.run("CREATE FUNCTION doze(float8) RETURNS bool IMMUTABLE PARALLEL SAFE LANGUAGE internal AS 'pg_sleep'")
    db.run("CREATE TABLE wide WITH (parallel_workers = 2) AS SELECT generate_series(1, 5000) AS id")
    db.set({"maintenance_work_mem": "256MB"})
    with running(db, "CREATE INDEX ON wide (doze(id))"):
        wait_until(lambda: reader.run("SELECT FROM pg_stat_activity WHERE leader_pid = %s", db.pid))
        reader.run("SELECT pg_sleep(0.3)")
        watch_until(reader, db.pid, lambda p: p.top).assert_adds_up()


@pytest.mark.parametrize("sql", ["DO 'BEGIN PERFORM pg_sleep(60); END'", "SELECT FROM few WHERE nap(60, id) IS NULL"])
def test_a_process_that_died_in_a_statement_counts_no_more(reader, connect, sql):
    db = connect()
    db.set(PARALLEL | {"parallel_leader_participation": "off"})
    with running(db, sql):
        wait_until(lambda: History(reader).waited("Timeout:PgSleep") > 0)
        if sql.startswith("DO"):
            reader.run("SELECT pg_terminate_backend(%s)", db.pid)
    wait_until(lambda: not reader.run("SELECT FROM pg_stat_activity WHERE state = 'active' AND query = %s", sql))
    reader.run("SELECT pg_tsc_history_reset(); SELECT pg_sleep(0.3)")
    assert History(reader).total_ms < 100


def test_no_id_is_a_hash_of_a_password(reader, connect):
    db = connect()
    for password in "aba":
        db.run(f"ALTER ROLE alice PASSWORD '{password}'")
    row = statement(reader, "ALTER ROLE")
    assert (row.queryid, row.calls) == (None, 3)


def test_a_burst_of_utility_statements_leaves_the_counts_of_queries(reader, connect):
    db = connect()
    db.run("SELECT pg_sleep(0.1)")
    statement(reader, "SELECT pg_sleep")
    with paused(worker_pid(reader)):
        db.run(";".join(f"SET burst.n{i} = 'x'" if db.version < 18 else f"NOTIFY n{i}, 'x'" for i in range(3000)))
    assert statement(reader, "SELECT pg_sleep").calls == 1


def test_a_hidden_blocker_and_a_hidden_function_on_one_node(reader, connect):
    holder, alice = connect(), connect(options="-c role=alice")
    holder.run("SELECT pg_advisory_lock(1)")
    with waiting(alice, "SELECT pg_advisory_xact_lock(1), definer(1)", reader, "advisory") as blocked:
        wait_until(lambda: History(reader).all("Blocked by"))
        holder.run("SELECT pg_advisory_unlock(1)")
        blocked.result()
    history = History(alice)
    assert list(history.one("Blocked by <insuff").waits) == ["Lock:advisory"]
    assert history.one("Result", "<insuff").self_ms > 200 and history.waited("Timeout") == 0


def test_a_held_cursor_runs_in_its_commit(reader, connect):
    connect().run("DECLARE held CURSOR WITH HOLD FOR SELECT nap(0.03, id) FROM few")
    History(reader).assert_slept(300, "DECLARE", "Plan", "Seq Scan on few")
    assert top(reader)[0].calls == 1


def test_a_cursor_that_began_outside_the_history_stops_at_its_plan(reader, connect):
    db = connect()
    db.run("BEGIN; DECLARE c CURSOR FOR SELECT pg_sleep(0) FROM few; FETCH c; CLOSE c; SET pg_tsc_instr.history = off")
    db.run("DECLARE c CURSOR FOR SELECT pg_sleep(0.03) FROM few; FETCH c; SET pg_tsc_instr.history = on")
    db.run("FETCH ALL c")
    History(reader).assert_slept(270, "DECLARE", "Plan")


def test_a_cursor_that_is_no_longer_profiled_stops_at_its_plan(reader, connect):
    db = connect(options="-c pg_tsc_instr.profile=all")
    db.run("BEGIN; DECLARE c CURSOR FOR SELECT pg_sleep(0.03) FROM few; SET pg_tsc_instr.profile = off")
    db.run("FETCH ALL c")
    History(reader).assert_slept(300, "DECLARE", "Plan")


def test_functions_of_one_name_keep_their_own_lines(reader, connect):
    db = connect()
    db.run("CREATE FUNCTION definer(text) RETURNS int LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.3); RETURN 1; END'")
    db.run("SELECT definer(1), definer('x')")
    assert [row.total_ms > 200 for row in History(reader).all("definer", "line 1: PERFORM")] == [True, True]


def test_a_report_with_a_byte_that_unicode_lacks(cluster, reader):
    reader.run("CREATE DATABASE windows ENCODING WIN1252 TEMPLATE template0")
    with cluster.connect(dbname="windows") as db:
        db.run("CREATE EXTENSION pg_tsc_instr")
        db.run(r"""DO $$ BEGIN EXECUTE E'SELECT pg_sleep(0.2) AS "a\x81\x80"'; END $$""")
        assert re.search(r"AS &#34;a\?&#8364;", db.value("SELECT pg_tsc_report()"))
