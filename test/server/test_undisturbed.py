"""Nothing interrupts a backend, so no code is foreign: all of it runs its full time, and is sampled like the rest."""

import subprocess
import time
from pathlib import Path

import pytest

from harness import AUTO_EXPLAIN, Cluster, sandbox
from plans import MODES, assert_sampled, pauses, process_status, wait_until
from profiles import ALL, last_profile, profile_of, running

COUNT = "SELECT count(*) FROM big"


@pytest.fixture
def db(hosted):
    hosted.set({"pg_tsc_instr.profile": "all", "pg_tsc_instr.sample_interval": 0.1})
    return hosted


def late(condition):
    """A query that evaluates the condition once, when its scan has long been hot."""
    return f"{COUNT} WHERE id <> 900000 OR ({condition}) AND pg_sleep(0.03) IS NULL"


def seconds_for(session, sql):
    began = time.monotonic()
    session.run(sql)
    return time.monotonic() - began


def assert_sampled_with_waits(session):
    profile = last_profile(session)
    scan = profile.one("Seq Scan on big")
    assert scan.error_ms > 0 and scan.waits["Timeout:PgSleep"] > 0
    assert_sampled(session)


@pytest.mark.parametrize("mode", [*MODES, "off"])
def test_no_timer_and_no_signal_handler(db, connect, mode):
    db.set(AUTO_EXPLAIN | {"pg_tsc_instr.mode": mode})
    timers = "pg_read_file('/proc/self/timers') = '' AND meddler_interruptions(20, id) = 0"
    assert db.value(f"{COUNT} WHERE id <> 900000 OR {timers}") == 1000000
    db.explain(COUNT)
    assert Path(f"/proc/{db.pid}/timers").read_text() == ""

    # glibc keeps two signals for its threads, and sets one of them up with the first.
    ours, stock = (int(process_status(session.pid, "SigCgt"), 16) & ~(3 << 31) for session in (db, connect("")))
    assert ours == stock


def test_c_function_that_claims_to_be_immutable(db):
    db.explain(late("set_config('test.cut', meddler_interruptions(50, id)::text, false) > ''"))
    assert_sampled_with_waits(db)
    assert last_profile(db).one("Seq Scan on big").total_ms >= 70 and db.value("SHOW test.cut") == "0"


def test_perl(db):
    if not db.run("SELECT 1 FROM pg_available_extensions WHERE name = 'plperl'"):
        pytest.skip("the server has no PL/Perl")
    db.run(
        """CREATE EXTENSION IF NOT EXISTS plperl;
        CREATE FUNCTION pg_temp.remaining() RETURNS float8 LANGUAGE plperl
        AS 'my (undef, $left) = select(undef, undef, undef, 0.05); $left'"""
    )
    db.explain(late("set_config('test.rest', pg_temp.remaining()::text, false) > ''"))
    assert_sampled_with_waits(db)
    assert db.value("SHOW test.rest") == "0"


@pytest.mark.parametrize(
    "statement, places",
    [("TABLE outside", ["planning", "start", "scan"]), ("INSERT INTO routed VALUES (15000)", ["routing", "insert"])],
)
def test_foreign_table(db, statement, places):
    db.explain(late(f"run('{statement}')"))
    assert pauses(db) == dict.fromkeys(places, "undisturbed")
    assert_sampled_with_waits(db)


def test_custom_scan(db):
    db.set({"custom_scan.enabled": "on", "custom_scan.pause": "on"})
    db.explain("SELECT FROM big WHERE id <> 900000 OR pg_sleep(0.03) IS NULL")
    assert pauses(db) == {"start": "undisturbed", "scan": "undisturbed"}
    assert_sampled_with_waits(db)


def test_utility_statement_has_waits(db):
    db.run("CREATE TEMP TABLE one AS SELECT 1 AS id")
    row = profile_of(db, "DO 'BEGIN CREATE INDEX ON one (meddler_doze(100000, 0, id)); END'").one("CREATE INDEX")
    assert row.waits["Extension:Extension"] >= 50


def test_vacuums_delay(db):
    db.run("CREATE TEMP TABLE lazy WITH (fillfactor = 10) AS SELECT generate_series(1, 150) AS id")
    db.run("SET vacuum_cost_delay = 20; SET vacuum_cost_limit = 1")
    db.run("CREATE TABLE lazy_too WITH (fillfactor = 10) AS TABLE lazy")
    try:
        assert seconds_for(db, "VACUUM lazy_too") >= 0.12
    finally:
        db.run("DROP TABLE lazy_too")


def test_idle_backend_is_left_asleep(db):
    db.explain(COUNT)
    before = int(process_status(db.pid, "voluntary_ctxt_switches"))
    time.sleep(0.15)

    # It goes to sleep, and may be woken by core's statistics timer.
    assert int(process_status(db.pid, "voluntary_ctxt_switches")) - before <= 2


def test_drop_database_keeps_its_patience(connect):
    """It gives other sessions 50 sleeps of 100 ms to leave."""
    session, observer = connect(options=f"{ALL} -c pg_tsc_instr.sample_interval=0.1"), connect()
    session.run("CREATE DATABASE doomed")
    guest = connect(dbname="doomed")
    with running(session, "DROP DATABASE doomed") as drop:
        wait_until(lambda: observer.run("SELECT 1 FROM pg_locks WHERE pid = %s AND locktype = 'object'", session.pid))
        time.sleep(0.7)
        guest.connection.close()
        assert drop.exception() is None


@pytest.mark.parametrize("setting", ["session_preload_libraries", "shared_preload_libraries"])
def test_commit_delay_and_files_whose_open_can_be_interrupted(setting):
    settings = [f"{setting} = pg_tsc_instr", "pg_tsc_instr.profile = all", "fsync = on", "work_mem = 64kB"]
    with Cluster(f"slow_open_{setting[1]}", settings, {"SLOW_OPEN": "pgsql_tmp"}) as cluster, cluster.connect() as db:
        db.run("CREATE EXTENSION pg_tsc_instr; CREATE TABLE t (id int)")
        db.explain("SELECT g FROM (SELECT generate_series(1, 300000) g) s ORDER BY -g")
        assert_sampled(db)
        db.run("SET commit_delay = 100000; SET commit_siblings = 0")
        assert seconds_for(db, "INSERT INTO t SELECT 1 FROM pg_sleep(0.01)") >= 0.11


def test_function_calls_are_not_hooked_until_something_is_profiled(hosted):
    """A hook would slow each SECURITY DEFINER call, and each lookup of a function."""
    hosted.run("BEGIN; DO 'BEGIN PERFORM 1; END'; COMMIT")
    assert not hosted.value("SELECT meddler_found_function_hooks()")


FOREIGN_PARTITIONS = """
CREATE TABLE remote (id int) PARTITION BY LIST (id);
DO $$ BEGIN FOR i IN 1..200 LOOP
    EXECUTE format('CREATE FOREIGN TABLE remote_%s PARTITION OF remote FOR VALUES IN (%1$s) SERVER outsider', i);
END LOOP; END $$;
CREATE TABLE one (id int) PARTITION BY LIST (id); CREATE TABLE one_all PARTITION OF one DEFAULT;
CREATE TABLE two (id int) PARTITION BY LIST (id); CREATE TABLE two_all PARTITION OF two DEFAULT;
CREATE FUNCTION fill() RETURNS void LANGUAGE sql AS 'INSERT INTO one VALUES (1); INSERT INTO two VALUES (1)';
"""


@pytest.fixture
def foreign_partitions(connect):
    session = connect(options=f"{ALL} -c search_path=partitions,public")
    session.run(f"CREATE SCHEMA partitions; {FOREIGN_PARTITIONS}")
    yield session
    session.run("DROP SCHEMA partitions CASCADE")


def test_inserts_take_no_notice_of_unrelated_foreign_partitions(foreign_partitions):
    """They read no catalog of foreign tables, and so cannot be slowed by it, nor leak what they read."""
    session = foreign_partitions
    scans = "SELECT pg_stat_get_xact_numscans(oid) FROM pg_class WHERE relname ~ '^pg_foreign_table(_relid_index)?$'"
    memory = "SELECT fill(), (SELECT sum(used_bytes) FROM pg_backend_memory_contexts WHERE g % 500 = 0)"
    session.run("BEGIN")
    before = session.run(scans)
    first, second = [used for _, used in session.run(f"{memory} FROM generate_series(1, 1000) g") if used]
    assert session.run(scans) == before and second - first < 500 * 1000
    session.run("ROLLBACK")


def test_inserts_while_foreign_partitions_are_dropped(foreign_partitions, cluster):
    script = sandbox() / "fill.sql"
    script.write_text("SELECT partitions.fill();")
    options = f"options='-c session_preload_libraries=pg_tsc_instr {ALL} -c search_path=partitions'"
    command = ["pgbench", "-n", "-h", cluster.data, "-T2", "-f", script, options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as pgbench:
        for i in range(1, 201):
            foreign_partitions.run(f"DROP FOREIGN TABLE remote_{i}")
            time.sleep(0.005)
        assert pgbench.wait() == 0, pgbench.stderr.read()


@pytest.mark.parametrize(
    "sql, flagged",
    [
        ("SELECT count(*) FROM dims JOIN facts USING (id)", False),
        ("DO 'BEGIN PERFORM FROM dims; END'", False),
        ("INSERT INTO plain SELECT id FROM dims", False),
        ("UPDATE target SET a = a WHERE false", True),
    ],
)
def test_es_instrument_is_set_only_for_triggers(db, sql, flagged):
    db.run("CREATE TEMP TABLE plain (id int); SELECT meddler_instrument_flags()")
    assert any(row.kind == "node" and row.loops for row in profile_of(db, sql).rows)
    assert bool(db.value("SELECT meddler_instrument_flags()")) == flagged


def test_es_instrument_is_never_set_beside_a_custom_scan(db):
    db.run(
        "CREATE TEMP TABLE t (id int); CREATE TRIGGER pass BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION pass_row()"
    )
    db.set({"custom_scan.enabled": "on", "custom_scan.strict": "on"})
    assert profile_of(db, "SELECT FROM dims").one("Custom Scan").rows == 200
    assert profile_of(db, "INSERT INTO t SELECT id FROM dims").one("Trigger pass").loops == 200
