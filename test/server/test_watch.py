"""Watching the statements that people watch, from another connection."""

import subprocess
import time

import pytest

from harness import PARALLEL, Cluster, as_server_user, sandbox
from profiles import READERS, STUCK, WATCHABLE, Profile, activity, ms_since, note, report, running, stacks, waiting
from profiles import watch_until, watchable_cluster

cluster = watchable_cluster(
    "pg_tsc_instr.watch_memory = 32kB",
    schema="""
    CREATE TABLE heavy AS SELECT array_fill(0, '{200000}') AS zeros;
    CREATE TABLE spread WITH (fillfactor = 10) AS SELECT generate_series(1, 20000) AS id;
    CREATE SEQUENCE progress;
    ANALYZE heavy, spread;
    """,
)

# Each comparison or hash of one of these rows takes milliseconds, and calls no node.
HEAVY_ROWS = "(SELECT zeros FROM heavy, generate_series(1, 30000) OFFSET 0) h"


@pytest.fixture
def db(connect):
    return connect()


@pytest.fixture
def watcher(connect):
    return connect()


def watch_it_grow(watcher, session, label):
    """Waits for a row to be the innermost, and then for 100 ms more of its own time. Returns that reading."""

    def self_ms(profile):
        is_innermost = profile.assert_adds_up().active()[-1:] == [label]
        return is_innermost * sum(row.self_ms for row in profile.rows if row.label == label and row.active)

    first = self_ms(watch_until(watcher, session.pid, self_ms))
    return watch_until(watcher, session.pid, lambda profile: self_ms(profile) >= first + 100)


def test_status_says_that_it_can_be_watched(watcher):
    assert watcher.status()["can_be_watched"] == "yes"


@pytest.mark.parametrize("mode", ["auto", "tsc", "system", "sampled"])
def test_blocked_from_its_first_call(db, watcher, connect, mode):
    holder, update = connect(), "UPDATE dims SET a = a WHERE id = 0"
    holder.run(f"BEGIN; {update}")
    db.set_mode(mode)
    began = time.monotonic()
    with waiting(db, f"BEGIN; {update}", watcher, "transactionid"):
        time.sleep(0.1)
        profile = Profile(watcher, db.pid).assert_adds_up()
        assert profile.active() == [update, "Update on dims"]
        assert 90 <= profile.one("Update on dims").self_ms <= profile.top.total_ms <= 1.01 * ms_since(began)
        shown = note(watcher, "Update on dims", db.pid)
        assert "Lock:transactionid" in shown and str(holder.pid) in shown

        row = activity(watcher, db.pid)
        assert (row.query, row.wait) == (update, f"Lock:transactionid; blocked by {holder.pid}")
        assert row.active_node == "Update on dims" and row.elapsed_ms >= 100
    holder.run("ROLLBACK")


def test_all_three_functions_and_the_activity(db, watcher):
    with waiting(db, STUCK, watcher):
        watch_until(watcher, db.pid, lambda profile: profile.one("Seq Scan").self_ms > 50 + 0.7 * profile.top.total_ms)
        assert "running" in note(watcher, pid=db.pid)
        frames, _ = max(stacks(watcher, db.pid), key=lambda line: line[1])
        assert frames[1:] == ["Aggregate", "Seq Scan on dims", "Timeout:PgSleep"]
        row = activity(watcher, db.pid)
        assert row.costliest_node == "Seq Scan on dims" and 70 <= row.percent <= 100


def test_explain_analyze_can_be_watched_by_default(db, watcher):
    db.run("SET pg_tsc_instr.profile = 'explain'")
    with waiting(db, f"EXPLAIN ANALYZE {STUCK}", watcher):
        assert Profile(watcher, db.pid).active() == [STUCK, "Aggregate", "Seq Scan on dims"]


@pytest.mark.parametrize("function", READERS)
def test_statement_that_is_not_profiled(db, watcher, function):
    db.run("TABLE dims; SET pg_tsc_instr.profile = 'explain'; SET pg_tsc_instr.history = off")
    with waiting(db, STUCK, watcher):
        assert watcher.run(f"SELECT * FROM {function}(%s)", db.pid) == []
        assert "pg_tsc_instr.profile" in watcher.notices[0] and activity(watcher, db.pid) is None


def test_queued_behind_alter_table(db, watcher, connect):
    holder = connect()
    db.run("SELECT 'an earlier statement'")
    holder.run("BEGIN; ALTER TABLE dims ADD b int")
    with waiting(db, "TABLE dims", watcher, "relation"):
        time.sleep(0.05)
        profile = Profile(watcher, db.pid).assert_adds_up()
        assert profile.top.label == "TABLE dims" and profile.top.active and profile.top.total_ms >= 50
        notes = " ".join(row.note or "" for row in report(watcher, db.pid))
        assert "Lock:relation" in notes and str(holder.pid) in notes
    holder.run("ROLLBACK")


def test_blocked_in_planning(db, watcher, connect):
    holder = connect()
    holder.run("CREATE TABLE indexed (id int PRIMARY KEY)")
    holder.run("BEGIN; REINDEX TABLE indexed")
    with waiting(db, "TABLE indexed", watcher, "relation"):
        assert Profile(watcher, db.pid).assert_adds_up().active() == ["TABLE indexed", "Planning"]
        assert str(holder.pid) in note(watcher, "Planning", db.pid)


@pytest.mark.parametrize("mode", ["auto", "sampled"])
def test_inside_one_long_sort(db, watcher, mode):
    db.set({"pg_tsc_instr.mode": mode, "work_mem": "64MB"})
    with running(db, f"SELECT FROM {HEAVY_ROWS} ORDER BY zeros"):
        profile = watch_it_grow(watcher, db, "Sort")
        assert profile.active()[-1] == "Sort" and activity(watcher, db.pid).wait is None


@pytest.mark.parametrize("mode", ["auto", "sampled"])
def test_inside_one_long_hash_build(db, watcher, mode):
    db.set({"pg_tsc_instr.mode": mode, "work_mem": "64MB", "enable_mergejoin": "off", "enable_nestloop": "off"})
    with running(db, f"SELECT FROM (SELECT generate_series(1, 100000000) g) o JOIN {HEAVY_ROWS} ON zeros = ARRAY[g]"):
        profile = watch_it_grow(watcher, db, "Hash")
        assert profile.one("Hash Join").self_ms < 0.5 * profile.one("Hash Join").total_ms


def test_deep_inside_a_trigger_and_a_function(db, watcher):
    db.run(
        f"""CREATE TEMP TABLE t (id int);
        CREATE FUNCTION pg_temp.stuck() RETURNS bigint LANGUAGE sql AS '{STUCK}';
        CREATE FUNCTION pg_temp.fire() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_temp.stuck(); END';
        CREATE TRIGGER slow AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION pg_temp.fire()"""
    )
    with waiting(db, "INSERT INTO t VALUES (1)", watcher):
        profile = watch_it_grow(watcher, db, "Seq Scan on dims")
        calls = ["Trigger slow", "fire", "line 1: PERFORM", "SELECT pg_temp.stuck()", "Result", "stuck"]
        assert profile.active()[1:] == [*calls, STUCK, "Aggregate", "Seq Scan on dims"]
        assert activity(watcher, db.pid).query == "INSERT INTO t VALUES (1)"


def test_procedure_after_its_commit_and_a_caught_error(db, watcher):
    caught = "BEGIN PERFORM 1 / (id - 9) FROM spread; EXCEPTION WHEN division_by_zero THEN END"
    block = f"DO $$ BEGIN COMMIT; {caught}; ROLLBACK; EXECUTE '{STUCK}'; END $$"
    with waiting(db, block, watcher):
        _, _, line, statement, *plan = Profile(watcher, db.pid).assert_adds_up().active()
    assert (line, plan) == ("line 1: EXECUTE", ["Aggregate", "Seq Scan on dims"]) and "pg_sleep" in statement


def test_fetch_from_a_cursor(db, watcher):
    db.run("BEGIN; DECLARE c CURSOR FOR SELECT pg_sleep(600 * (id / 50)) FROM spread; FETCH 49 c; SELECT 1")
    with waiting(db, "FETCH c", watcher):
        scan = Profile(watcher, db.pid).assert_adds_up().one("Seq Scan on spread")
        assert scan.active and scan.rows == 49


@pytest.mark.parametrize("mode", ["auto", "sampled", "tsc", "system"])
def test_reading_is_at_most_200_ms_of_work_old(db, watcher, mode):
    """A row takes at least 10 ms, and the sequence says how many have begun."""
    db.set_mode(mode)
    db.run("ALTER SEQUENCE progress RESTART")
    with waiting(db, "SELECT count(pg_sleep(0.01)::text || nextval('progress')) FROM spread", watcher):
        done = 0
        while done < 45:
            done = watcher.value("SELECT last_value FROM progress")
            profile = Profile(watcher, db.pid).assert_adds_up()
            assert sum(row.rows for row in profile.rows if row.label.endswith("on spread")) >= done - 22
            time.sleep(0.02)


def test_watching_interrupts_no_system_call(db, watcher):
    with running(db, "SELECT meddler_interruptions(400) FROM dims LIMIT 1") as statement:
        seen = []
        while not statement.done():
            seen += [row for row in Profile(watcher, db.pid).all("meddler_interruptions") if row.active]
            activity(watcher, db.pid)
        assert statement.result() == [(0,)]
    assert max(row.self_ms for row in seen) >= 50


def test_parallel_workers_show_under_the_leaders_pid(db, watcher):
    db.set(PARALLEL | {"parallel_leader_participation": "off"})
    with running(db, "SELECT count(*) FROM spread WHERE pg_sleep(0.01) IS NOT NULL"):

        def rows(profile):
            return sum(row.rows for row in profile.all("Parallel Seq Scan on spread"))

        first = rows(watch_until(watcher, db.pid, rows))
        profile = watch_until(watcher, db.pid, lambda profile: rows(profile) > first)
        scan = profile.one("Parallel Seq Scan on spread")
        assert scan.active and scan.self_ms >= 5 * scan.rows and profile.is_active("Gather")
        assert min(row.self_ms for row in profile.rows) >= 0
        assert watcher.run("SELECT pid FROM pg_tsc_activity() WHERE pid <> pg_backend_pid()") == [(db.pid,)]


def test_in_another_database_and_encoding(connect, watcher):
    watcher.run("CREATE DATABASE other TEMPLATE template0 ENCODING 'LATIN1'")
    session = connect(dbname="other", client_encoding="UTF8")
    session.run("CREATE TABLE café AS SELECT 1 AS id")
    with waiting(session, "SELECT pg_sleep(600) FROM café", watcher):
        assert Profile(watcher, session.pid).assert_adds_up().is_active('Seq Scan on "caf')
        assert activity(watcher, session.pid).query.startswith("SELECT pg_sleep(600) FROM caf")
        assert report(watcher, session.pid) and stacks(watcher, session.pid)


def test_on_a_standby(cluster):
    data = sandbox() / "clusters" / "watched_standby"
    backup = ["pg_basebackup", "-h", str(cluster.data), "-D", str(data), "-R", "--checkpoint=fast", "--no-sync"]
    subprocess.run(as_server_user(backup), check=True, capture_output=True)
    for lock in data.glob(".s.PGSQL.*"):
        lock.unlink()
    with Cluster("watched_standby", WATCHABLE) as standby, standby.connect() as session, standby.connect() as watcher:
        assert session.value("SELECT pg_is_in_recovery()")
        with waiting(session, STUCK, watcher):
            assert Profile(watcher, session.pid).assert_adds_up().is_active("Seq Scan on dims")
            assert activity(watcher, session.pid).wait == "Timeout:PgSleep"


def test_more_nodes_than_the_slot_holds(db, watcher):
    branches = ["SELECT 1 FROM heavy"] * 400
    branches[350] = "SELECT length(pg_sleep(0.15)::text) FROM heavy costly"
    branches[390] = "SELECT length(pg_sleep(0.01)::text) FROM spread"
    with running(db, " UNION ALL ".join(branches)):
        profile = watch_until(watcher, db.pid, lambda profile: profile.is_active("Seq Scan on spread"))
        assert profile.assert_adds_up().one("Seq Scan on heavy costly").self_ms >= 135
        (left_out,) = [row for row in report(watcher, db.pid) if "left out" in row.node]
        assert int(left_out.node.split()[0]) > 100 and "watch_memory" in left_out.note
    assert len(Profile(db).all("Seq Scan")) == 400


# The slot is refreshed between the scan's two calls, while its parent is busy.
STUCK_LATER = """SELECT length(md5(repeat('x', 30000000 + id))) FROM
    (SELECT id FROM dims WHERE id = 0 OR pg_sleep(600) IS NULL OFFSET 0) d"""


@pytest.mark.parametrize("stuck", [STUCK, STUCK_LATER], ids=["first call", "later call"])
def test_blocked_in_a_node_that_the_slot_does_not_hold(db, watcher, stuck):
    with waiting(db, "SELECT 1 FROM spread WHERE id < 0 UNION ALL " * 400 + stuck, watcher):
        time.sleep(0.05)
        innermost = [row for row in Profile(watcher, db.pid).assert_adds_up().rows if row.active][-1]
        assert innermost.label == "Seq Scan on dims" and innermost.self_ms >= 45
        assert activity(watcher, db.pid).wait == "Timeout:PgSleep"


def test_more_text_than_the_slot_holds(connect, watcher):
    session = connect(client_encoding="UTF8")
    for padding in ("", "x", "xx"):
        with waiting(session, f"SELECT pg_sleep(600) FROM dims WHERE '{padding}{'漢' * 20000}' > ''", watcher):
            profile = Profile(watcher, session.pid).assert_adds_up()
            assert "漢" in profile.top.label and profile.is_active("Seq Scan on dims")
