"""Time goes to the right row of the history. Each test sleeps in one place, and finds the sleep there."""

import psycopg2
import pytest

from harness import AUTO_EXPLAIN, PARALLEL
from histories import History, history_cluster, statement, top
from plans import wait_until
from profiles import Profile, activity, either_protocol, note, running, waiting, watch_until

cluster = history_cluster(
    "session_preload_libraries = auto_explain",
    schema="""
    CREATE TABLE few AS SELECT generate_series(1, 10) AS id;
    CREATE TABLE many AS SELECT generate_series(1, 20000) AS id;
    CREATE TABLE keyed (id int PRIMARY KEY);
    INSERT INTO keyed SELECT * FROM many;
    CREATE TABLE parts (id int PRIMARY KEY) PARTITION BY RANGE (id);
    CREATE TABLE parts_0 PARTITION OF parts FOR VALUES FROM (0) TO (5000);
    CREATE TABLE parts_1 PARTITION OF parts FOR VALUES FROM (5000) TO (10000);
    CREATE TABLE parts_2 PARTITION OF parts FOR VALUES FROM (10000) TO (30000);
    INSERT INTO parts SELECT * FROM many;
    CREATE FUNCTION slow_trigger() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.3); RETURN NULL; END';
    CREATE TABLE checked_late (id int);
    CREATE CONSTRAINT TRIGGER late AFTER INSERT ON checked_late INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION slow_trigger();
    CREATE TABLE checked (id int);
    CREATE TRIGGER soon AFTER INSERT ON checked FOR EACH ROW EXECUTE FUNCTION slow_trigger();
    CREATE FUNCTION folded() RETURNS bool IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN nap(0.3, 0) IS NULL; END';
    CREATE PROCEDURE catcher() LANGUAGE plpgsql AS $$ BEGIN
        BEGIN
            PERFORM 1 / (id - 5) FROM few;
        EXCEPTION WHEN division_by_zero THEN NULL; END;
        ROLLBACK;
        FOR i IN 1..3 LOOP
            CONTINUE WHEN nap(0.1, i) IS NULL;
        END LOOP;
    END $$;
    ANALYZE""",
)
client = either_protocol()

NAPS = "nap(0.03, id) IS NOT NULL"
SETTINGS = {
    "plain": {},
    "profiled": {"pg_tsc_instr.profile": "all"},
    "timed": AUTO_EXPLAIN,
    "exact": {**AUTO_EXPLAIN, "pg_tsc_instr.mode": "system"},
    "counted": {**AUTO_EXPLAIN, "auto_explain.log_timing": "off"},
}
CASES = {
    "a scan under a join": (
        f"SELECT count(*) FROM many JOIN (SELECT * FROM few WHERE {NAPS} OFFSET 0) f USING (id)",
        ["Plan", "Aggregate", "Hash Join", "Hash", "Seq Scan on few"],
    ),
    "a node after its child": ("SELECT max(nap(0.03, id)::int) FROM few", ["Plan", "Aggregate"]),
    "a lookup": ("SELECT nap(0.3, id) FROM keyed WHERE id = 3", ["Plan", "Index Only Scan using keyed_pkey on keyed"]),
    "a subplan": (
        "SELECT (SELECT nap(0.03, k.id) FROM keyed k WHERE k.id = few.id) FROM few",
        ["Seq Scan on few", "Index Only Scan using keyed_pkey on keyed k"],
    ),
    "a CTE": (
        f"WITH c AS MATERIALIZED (SELECT * FROM few WHERE {NAPS}) SELECT * FROM c",
        ["CTE Scan on c", "Seq Scan on few"],
    ),
    "planning": ("SELECT * FROM few WHERE folded()", ["SELECT * FROM few", "Planning", "folded", "line 1: RETURN"]),
    "a trigger": (
        "INSERT INTO checked VALUES (1)",
        ["Plan", "AFTER triggers", "slow_trigger", "line 1: PERFORM", "SELECT pg_sleep($1)", "Plan", "Result"],
    ),
    "a commit": (
        "INSERT INTO checked_late VALUES (1)",
        ["INSERT INTO checked_late", "Commit", "slow_trigger", "line 1: PERFORM", "SELECT", "Plan", "Result"],
    ),
    "a line after an error and a rollback": ("CALL catcher()", ["CALL catcher()", "catcher", "line 7: CONTINUE"]),
    "a utility statement's plan": (
        f"CREATE TEMP TABLE copied AS SELECT * FROM few WHERE {NAPS}",
        ["CREATE TEMP TABLE", "Plan", "Seq Scan on few"],
    ),
}


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("case", CASES)
def test_the_row_that_slept_has_the_time(reader, cluster, case, settings):
    sql, path = CASES[case]
    with cluster.connect() as db:
        db.set(SETTINGS[settings])
        db.run(sql)
    History(reader).assert_slept(300, *path)


@pytest.mark.parametrize("case", ["a lookup", "a commit", "planning"])
def test_either_protocol(reader, client, case):
    sql, path = CASES[case]
    client.run(sql)
    History(reader).assert_slept(300, *path)
    assert statement(reader, sql[:10]).calls == 1


def test_execute_goes_by_its_prepared_statement(reader, connect):
    db = connect()
    db.run("PREPARE slow(int) AS SELECT nap(0.1, id) FROM keyed WHERE id = $1")
    for _ in range(7):
        db.run("EXECUTE slow(3)")
    History(reader).assert_slept(700, "", "Plan", "Index Only Scan")
    first = top(reader)[0]
    assert first.calls == 7 and not any(row.calls for row in top(reader) if row.query.startswith("EXECUTE"))
    assert reader.value("SELECT sum(calls) FROM pg_stat_statements WHERE queryid = %s", first.queryid) >= 7


def test_cursors_fetched_in_turn_keep_their_own_nodes(reader, connect):
    db = connect()
    db.run(
        f"BEGIN; DECLARE a CURSOR FOR SELECT * FROM many; DECLARE b CURSOR FOR SELECT * FROM few WHERE {NAPS} LIMIT 20"
    )
    for _ in range(10):
        db.run("FETCH a; FETCH b")
    History(reader).assert_slept(300, "DECLARE", "Plan", "Limit", "Seq Scan on few")


def test_a_failed_statement_keeps_its_time_and_leaves_nothing_open(reader, connect):
    db = connect()
    for start in ("", "BEGIN; SAVEPOINT s;"):
        with pytest.raises(psycopg2.errors.DivisionByZero):
            db.run(f"{start} SELECT 1 / (id - 10) FROM few WHERE {NAPS}")
    History(reader).assert_slept(600, "SELECT $1 / (id", "Plan", "Seq Scan on few")
    reader.run("SELECT pg_tsc_history_reset(); SELECT pg_sleep(0.2)")
    assert History(reader).total_ms < 50
    db.run("ROLLBACK; SELECT pg_sleep(0.3)")
    assert History(reader).one("SELECT pg_sleep", "Plan").above.parent is None


def test_a_killed_statement_keeps_its_time(reader, connect):
    db = connect()
    with waiting(db, "SELECT pg_sleep(60)", reader):
        wait_until(lambda: History(reader).waited("Timeout:PgSleep") > 300)
        reader.run("SELECT pg_terminate_backend(%s)", db.pid)
        wait_until(lambda: not reader.run("SELECT FROM pg_stat_activity WHERE pid = %s", db.pid))
    assert statement(reader, "SELECT pg_sleep").calls == 1
    History(reader).assert_slept(300, "Result")


def test_a_later_statements_lock_wait_is_not_the_earlier_ones(reader, connect):
    holder, db = connect(), connect()
    holder.run("BEGIN; LOCK few")
    with waiting(db, "SELECT 1; SELECT * FROM few", reader, "relation"):
        wait_until(lambda: History(reader).waited("Lock:relation") > 300)
        row = History(reader).one("SELECT $1; SELECT * FROM few", "Parsing and locks")
        assert row.total_ms > 300 and row.queryid is None
    history = History(reader)
    assert history.one("SELECT * FROM few", "Parsing and locks").total_ms > 300 and not history.all("SELECT $1; ")


def test_the_blocker_changes_with_the_locks_holder(reader, connect):
    first, second, db = connect(), connect(), connect()
    first.run("BEGIN; SELECT FROM few AS first")
    second.run("BEGIN; SELECT FROM few AS second")
    with waiting(db, "BEGIN; LOCK few", reader, "relation"):
        wait_until(lambda: History(reader).all("Blocked by"))
        named, other = (first, "second") if "first" in History(reader).one("Blocked by").label else (second, "first")
        named.run("COMMIT")
        named.run("BEGIN; SELECT 'innocent' AS innocent")
        wait_until(
            lambda: [row for row in History(reader).all("Blocked by") if other in row.label and row.self_ms > 300]
        )
    assert sum(row.self_ms for row in History(reader).all("Blocked by") if "innocent" in row.label) == 0


def test_partitions_are_one_row_of_one_plan(reader, connect):
    db = connect()
    db.set({"enable_seqscan": "off", "enable_bitmapscan": "off"})
    for low, high in ((1, 4), (6001, 6004), (4998, 5001), (9998, 10001)):
        db.run(f"SELECT id FROM parts WHERE id BETWEEN {low} AND {high} AND {NAPS}")
    History(reader).assert_slept(480, "Plan", "Index Only Scan using (id) on parts")
    assert History(reader).one("SELECT id FROM parts", "Plan").calls == 4
    assert len(History(reader).all("Index Only Scan")) == 1


def test_a_temporary_tables_name_makes_no_new_plan_but_another_tables_does(reader, connect):
    db = connect()
    db.run("CREATE TEMP TABLE a AS TABLE few; CREATE TEMP TABLE b AS TABLE few")
    for table in ("a", "b", "few", "few AS renamed"):
        db.run(f"SELECT id + 1 FROM {table}")
    plans = {row.above.label.split("FROM ")[1]: row.planid for row in History(reader).all("SELECT id +", "Plan")}
    assert plans["a"] == plans["b"] != plans["few"] and len(set(plans.values())) == 2


def test_mode_off_stops_at_the_statement(reader, connect):
    connect(options="-c pg_tsc_instr.mode=off").run("CALL catcher()")
    connect(options="-c pg_tsc_instr.mode=off").run(f"SELECT * FROM few WHERE {NAPS}")
    history = History(reader)
    assert {row.kind for row in history.rows} <= {"statement", "planning", "other"}
    slept = [row for row in history.rows if (row.waits or {}).get("Timeout:PgSleep", 0) > 150]
    assert [(row.parent, row.calls) for row in slept] == [(None, 1)] * 2


def test_a_cursor_that_is_read_on_in_mode_off_keeps_its_own_nodes(reader, connect):
    db = connect()
    db.run(
        """CREATE FUNCTION pg_temp.read_on() RETURNS int LANGUAGE plpgsql SET pg_tsc_instr.mode = off
        AS $$ DECLARE c refcursor := 'c'; BEGIN MOVE ALL FROM c; RETURN 1; END $$"""
    )
    db.run(
        "BEGIN; DECLARE c CURSOR FOR SELECT g FROM generate_series(0, 1) g WHERE nap(0.3 * g, g) IS NOT NULL LIMIT 9"
    )
    db.run("FETCH c")
    db.run("SELECT count(*) + pg_temp.read_on() FROM few")
    db.run("COMMIT")
    history = History(reader)
    history.assert_slept(300, "Aggregate", "DECLARE", "Plan", "Limit", "Function Scan")


def test_a_session_can_stay_out(reader, connect):
    db = connect(options="-c pg_tsc_instr.history=off")
    db.run("SELECT pg_sleep(0.2)")
    assert History(reader).rows == [] and "off" in db.status()["history"]
    db.run("SET pg_tsc_instr.history = on; SELECT pg_sleep(0.2)")
    History(reader).assert_slept(200, "Result")


@pytest.mark.parametrize("leader", ["on", "off"])
@pytest.mark.parametrize("settings", ["plain", "profiled"])
def test_parallel_workers_stand_under_their_leaders_statement(reader, connect, leader, settings):
    db = connect()
    db.set(PARALLEL | SETTINGS[settings] | {"parallel_leader_participation": leader, "enable_mergejoin": "off"})
    db.run("SELECT count(*) FROM many a JOIN many b USING (id) WHERE nap((a.id % 500 = 0)::int * 0.03, 0) IS NOT NULL")
    history = History(reader)
    history.assert_slept(1200, "Parallel Seq Scan on many a")
    assert {row.path[0][:15] for row in history.all("Parallel Seq Scan on many a")} == {"SELECT count(*)"}
    assert "Parallel Hash Join" in history.one("Parallel Seq Scan on many a").path
    assert statement(reader, "SELECT count(*)").calls == 1


def test_a_workers_inner_statements_are_counted(reader, connect):
    db = connect()
    db.run(
        "CREATE FUNCTION napper(int) RETURNS bool PARALLEL SAFE LANGUAGE plpgsql AS"
        " 'BEGIN IF $1 % 1000 = 0 THEN PERFORM nap(0.05, 0); END IF; RETURN true; END'"
    )
    db.set(PARALLEL | {"parallel_leader_participation": "off"})
    db.run("SELECT count(*) FROM many WHERE napper(id)")
    history = History(reader)
    history.assert_slept(1000, "Parallel Seq Scan on many", "napper", "line 1: PERFORM", "SELECT nap", "Plan", "Result")
    assert history.one("line 1: PERFORM", "SELECT nap").calls == 20


def test_without_query_ids_a_statement_is_known_by_its_text(reader, connect):
    db = connect(options="-c compute_query_id=off")
    for i in range(10):
        db.run(f"SELECT nap(0.03, id) FROM keyed WHERE id = {i + 1}")
    row = statement(reader, "SELECT nap")
    assert (row.queryid, row.calls, row.query) == (None, 10, "SELECT nap($1, id) FROM keyed WHERE id = $2")
    assert any("Index Only Scan" in node for node, in reader.run("SELECT node FROM pg_tsc_history(NULL)"))


def test_utility_statements_have_cores_id_unless_that_hashes_constants(reader, connect):
    db = connect()
    db.run("CREATE PROCEDURE takes(int) LANGUAGE sql AS 'SELECT 1'")
    for i in range(5):
        db.run(f"CALL takes({i})")
        db.run("ANALYZE few")
    known = dict(reader.run("SELECT query, queryid FROM pg_stat_statements"))
    call, analyze = statement(reader, "CALL takes"), statement(reader, "ANALYZE few")
    assert (call.calls, call.queryid) == (5, known["CALL takes($1)"] if db.version >= 17 else None)
    assert (analyze.calls, analyze.queryid) == (5, known["ANALYZE few"] if db.version >= 16 else None)


def test_a_statement_without_a_profile_can_be_watched(reader, connect):
    db = connect()
    with running(
        db, "SELECT max(nap(30 * (id = 10)::int, id)::int) FROM few WHERE nap(0.03, id) IS NOT NULL AND 'x' > ''"
    ):
        profile = watch_until(reader, db.pid, lambda p: any(r.label == "Aggregate" and r.self_ms > 600 for r in p.rows))
        assert profile.assert_adds_up().active()[1:] == ["Aggregate"] and "'x'" not in profile.top.label
        assert 180 < profile.one("Seq Scan on few").self_ms < profile.top.total_ms - 600
        assert {(row.rows, row.loops) for row in profile.rows} == {(None, None)}
        assert "from samples" in note(reader, pid=db.pid)
        row = activity(reader, db.pid)
        assert (row.active_node, row.costliest_node, row.wait) == ("Aggregate", "Aggregate", "Timeout:PgSleep")
    wait_until(lambda: Profile(reader, db.pid).rows == [])


def notes_of(reader, start):
    id = statement(reader, start).queryid
    rows = reader.run(f"SELECT node, note FROM pg_tsc_history({id})")
    return {node.strip(): (text or "").replace("\n", " ") for node, text in rows}


def test_a_scan_names_the_columns_of_its_filter(connect, reader):
    session = connect()
    session.run("SELECT count(*) FROM few WHERE nap(0.03, id) IS NOT NULL AND id <> 987654")
    session.run(
        "SELECT max(id) FROM parts WHERE CASE WHEN id % 4000 = 0 THEN nap(0.05, id) IS NOT NULL END GROUP BY id % 2"
    )
    notes = notes_of(reader, "SELECT count(*) FROM few")
    assert notes["Seq Scan on few"].startswith("filter on id;") and "987654" not in str(notes)
    assert notes_of(reader, "SELECT max(id) FROM parts")["Seq Scan on parts"].startswith("its partitions; filter on id")


@pytest.mark.parametrize("work_mem", ["64kB", "200MB"])
def test_a_spill_is_noted_at_its_statement_and_its_node(connect, reader, work_mem):
    session = connect()
    session.set({"work_mem": work_mem, "max_parallel_workers_per_gather": 0})
    sql = "SELECT count(*) FROM (SELECT repeat('x', 1000 + id % 2) r FROM many ORDER BY id % 7 OFFSET 0) s WHERE r > ''"
    blocks = session.value(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {sql}")[0]["Plan"]["Temp Written Blocks"]

    def is_sampled_enough():
        session.run(sql)
        history = History(reader)
        return history.waited("IO:Buf") > 0 if blocks else history.total_ms > 300

    reader.run("SELECT pg_tsc_history_reset()")
    wait_until(is_sampled_enough)
    size = reader.value(f"SELECT pg_size_pretty({statement(reader, sql[:20]).calls * blocks * 8192}::bigint)")
    spilled = {node[:6]: text for node, text in notes_of(reader, sql[:20]).items() if "spilled" in text}
    assert bool(blocks) == (work_mem == "64kB") and set(spilled) == ({"SELECT", "Sort"} if blocks else set())
    assert not blocks or f"spilled {size}" in spilled["SELECT"]
