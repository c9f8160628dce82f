"""Time stands under whoever called: subplans, functions, triggers and foreign keys."""

import pytest

from harness import AUTO_EXPLAIN
from profiles import profile_of


@pytest.fixture(params=["alone", "auto_explain"])
def db(db, request):
    db.set({"pg_tsc_instr.profile": "all"} | (AUTO_EXPLAIN if request.param == "auto_explain" else {}))
    return db


def define(session, name, body, returns="int"):
    session.run(f"CREATE FUNCTION pg_temp.{name} RETURNS {returns} LANGUAGE plpgsql AS $f$ BEGIN {body}; END $f$")


def test_initplan_stands_once_and_leaves_the_node_that_pulled_it(db):
    profile = profile_of(db, "SELECT count(*) FROM dims WHERE id > (SELECT length(pg_sleep(0.15)::text))")
    assert profile.one("Result").self_ms >= 135


def test_function_time_is_not_its_callers_own(db):
    define(db, "f()", "PERFORM pg_sleep(0.15); RETURN 1")
    profile = profile_of(db, "SELECT pg_temp.f() FROM dims WHERE id + 0 = 1")
    scan, inner = profile.one("Seq Scan on dims"), profile.one("SELECT pg_sleep")
    assert profile.outer(inner) is scan and inner.total_ms >= 135


def test_each_caller_has_its_own_copy(db):
    define(db, "f()", "PERFORM count(*) FROM dims; RETURN 1")
    sql = "SELECT pg_temp.f() FROM generate_series(1, 3) x UNION ALL SELECT pg_temp.f() FROM generate_series(1, 5) y"
    profile = profile_of(db, sql)
    copies = {profile.outer(row).label[-1]: row.loops for row in profile.all("SELECT count(*) FROM dims")}
    assert copies == {"x": 3, "y": 5}


def test_same_text_is_one_statement_however_often_it_is_planned(db):
    profile = profile_of(db, "DO $$ BEGIN FOR i IN 1..30 LOOP EXECUTE 'SELECT FROM dims d' || i % 2; END LOOP; END $$")
    statements = profile.all("SELECT FROM dims")
    assert sorted((row.label[-1], row.loops, row.rows) for row in statements) == [("0", 15, 3000), ("1", 15, 3000)]
    for statement in statements:
        assert [row.loops for row in profile.children(statement) if row.kind == "planning"] == [15]


def test_another_plan_is_another_statement(db):
    profile = profile_of(
        db,
        """DO $$ DECLARE n int; BEGIN FOREACH n IN ARRAY '{2, 20000, 3, 2}'::int[] LOOP
            EXECUTE 'SELECT max(note) FROM facts WHERE id < $1' USING n;
        END LOOP; END $$""",
    )
    by_index, whole = profile.one("Index Scan using facts_pkey"), profile.one("Seq Scan on facts")
    assert [profile.callers(scan)[1].loops for scan in (by_index, whole)] == [3, 1]
    assert (by_index.rows, whole.rows) == (4, 19999)


def test_same_text_on_another_table_is_another_statement(db):
    profile = profile_of(
        db,
        """DO $$ BEGIN
            EXECUTE 'SELECT FROM dims'; CREATE TEMP TABLE dims (id int); EXECUTE 'SELECT FROM dims';
        END $$""",
    )
    assert [(row.loops, row.rows) for row in profile.all("SELECT FROM dims")] == [(1, 200), (1, 0)]


def test_sql_function_shows_each_statement_by_its_own_text(db):
    body = "SELECT count(*) FROM dims; SELECT max(a) FROM dims"
    db.run(f"CREATE FUNCTION pg_temp.f() RETURNS int LANGUAGE sql AS '{body}'")
    profile = profile_of(db, "SELECT pg_temp.f() FROM generate_series(1, 4)")
    inner = [(row.label, row.loops) for row in profile.rows[1:] if row.kind == "statement"]
    assert inner == [(text, 4) for text in body.split("; ")]


def test_set_returning_sql_function_runs_in_turns_with_its_caller(db):
    db.run("CREATE FUNCTION pg_temp.f() RETURNS SETOF int LANGUAGE sql AS 'SELECT id FROM dims'")
    profile = profile_of(db, "SELECT pg_sleep(0.005) FROM (SELECT pg_temp.f() LIMIT 30) s")
    inner = profile.one("SELECT id FROM dims")
    assert (inner.loops, profile.one("Seq Scan on dims").rows) == (1, 30)
    assert profile.one("Subquery Scan on s").self_ms >= 100


def test_loop_body_is_not_inside_the_loops_query(db):
    loop = "FOR r IN SELECT id FROM dims LOOP PERFORM count(*) FROM generate_series(1, 2); END LOOP"
    profile = profile_of(db, f"DO $$ DECLARE r record; BEGIN {loop}; END $$")
    query, body = profile.one("SELECT id FROM dims"), profile.one("SELECT count(*)")
    assert (query.loops, query.rows, body.loops) == (1, 200, 200)
    assert profile.outer(query) is profile.outer(body) is profile.top


def test_cursor_opened_by_an_earlier_statement(db):
    define(db, "opened()", "DECLARE c refcursor := 'c'; BEGIN OPEN c FOR TABLE dims; RETURN 1; END")
    db.run("BEGIN; SELECT pg_temp.opened()")
    for _ in range(2):
        profile = profile_of(db, "DO $$ DECLARE c refcursor := 'c'; BEGIN MOVE 30 FROM c; END $$")
        assert profile.top.label.startswith("DO") and profile.one("Seq Scan on dims").rows == 30
    db.run("COMMIT")


def test_recursion_nests(db):
    define(db, "f(n int)", "IF n > 0 THEN PERFORM pg_temp.f(n - 1); END IF; RETURN n")
    profile = profile_of(db, "SELECT pg_temp.f(4)")
    assert [len(profile.callers(row)) for row in profile.all("SELECT pg_temp.f(n - 1)")] == [4, 8, 12, 16]


def test_function_run_by_the_planner(db):
    db.run(
        """CREATE FUNCTION pg_temp.f() RETURNS int LANGUAGE plpgsql IMMUTABLE
        AS 'BEGIN PERFORM FROM dims; RETURN 1; END'"""
    )
    profile = profile_of(db, "SELECT pg_temp.f()")
    assert profile.path(profile.one("SELECT FROM dims")) == ["Planning", "f", "line 1: PERFORM", "SELECT FROM dims"]


@pytest.mark.parametrize("prefix", ["", "EXPLAIN ANALYZE "])
def test_triggers(db, prefix):
    define(db, "early()", "PERFORM pg_sleep(0.02) AS early; RETURN new", "trigger")
    define(db, "late()", "PERFORM pg_sleep(0.01) AS late; RETURN new", "trigger")
    db.run(
        """CREATE TEMP TABLE t (id int);
        CREATE TRIGGER early BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION pg_temp.early();
        CREATE TRIGGER late AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION pg_temp.late();
        CREATE TRIGGER never AFTER DELETE ON t FOR EACH ROW EXECUTE FUNCTION pg_temp.late()"""
    )
    profile = profile_of(db, f"{prefix}INSERT INTO t SELECT generate_series(1, 3)")
    for name, seconds in (("early", 0.02), ("late", 0.01)):
        trigger, inner = profile.one(f"Trigger {name}"), profile.one(f"SELECT pg_sleep({seconds})")
        assert (trigger.kind, trigger.loops, inner.loops, profile.outer(inner)) == ("trigger", 3, 3, trigger)
        assert trigger.total_ms >= 2700 * seconds
    assert not profile.all("Trigger never")


def test_trigger_that_runs_no_statement(db):
    define(db, "f()", "DECLARE done text := pg_sleep(0.05); BEGIN RETURN new; END", "trigger")
    db.run("CREATE TEMP TABLE t (id int)")
    db.run("CREATE TRIGGER own BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION pg_temp.f()")
    profile = profile_of(db, "INSERT INTO t VALUES (1), (2), (3)")
    (function,) = profile.children(profile.one("Trigger own"))
    assert (function.label, function.loops) == ("f", 3) and function.total_ms >= 135


def test_triggers_are_named_as_explain_names_them(db):
    db.run(
        """CREATE TEMP TABLE a (id int PRIMARY KEY);
        CREATE TEMP TABLE b (id int PRIMARY KEY CONSTRAINT b_a REFERENCES a ON DELETE CASCADE);
        CREATE TEMP TABLE c (id int CONSTRAINT c_b REFERENCES b ON DELETE CASCADE);
        INSERT INTO a VALUES (1), (2); INSERT INTO b TABLE a; INSERT INTO c TABLE a;
        CREATE TEMP TABLE p (id int) PARTITION BY LIST (id);
        CREATE TEMP TABLE p1 PARTITION OF p FOR VALUES IN (1);
        CREATE TEMP TABLE p2 PARTITION OF p FOR VALUES IN (2);
        CREATE TRIGGER routed BEFORE INSERT ON p FOR EACH ROW EXECUTE FUNCTION pass_row()"""
    )
    for sql in ("DELETE FROM a", "INSERT INTO p VALUES (1), (2), (2)"):
        lines = [line for line, in db.run(f"EXPLAIN ANALYZE {sql}") if line.startswith("Trigger")]
        ours = db.run(
            "SELECT label || ' on ' || relation::regclass, loops FROM pg_tsc_profile_nodes() WHERE kind = 'trigger'"
        )
        assert len(lines) == 2
        assert sorted(ours) == sorted((line.split(":")[0], int(line.split("calls=")[1])) for line in lines)


@pytest.mark.parametrize("end", ["COMMIT", "ROLLBACK"])
@pytest.mark.parametrize("form", ["CALL pg_temp.batches()", "DO 'BEGIN CALL pg_temp.batches(); END'"])
def test_procedure_that_ends_transactions(db, form, end):
    db.run(
        f"""CREATE TEMP TABLE t (id int);
        CREATE PROCEDURE pg_temp.batches() LANGUAGE plpgsql AS $$ DECLARE r record; BEGIN
            FOR r IN SELECT id FROM dims WHERE id + 0 < 5 LOOP
                INSERT INTO t SELECT 1 FROM pg_sleep(0.005); {end};
            END LOOP;
        END $$"""
    )
    profile = profile_of(db, form)
    insert = profile.one("INSERT INTO t")
    assert profile.top.label.split()[0] == form.split()[0] and profile.active() == []
    assert insert.loops == 5 and insert.total_ms >= 22

    # The first end of a transaction reads the rest of the loop's query.
    scans = {profile.path(scan)[-3]: scan.rows for scan in profile.all("Seq Scan on dims")}
    assert scans == {"line 2: FOR over SELECT rows": 1, f"line 3: {end}": 4}


def test_statement_that_repeats_stops_reading_the_counter(machine):
    session = machine(options="-c pg_tsc_instr.profile=all")
    profile = profile_of(session, "DO 'BEGIN FOR i IN 1..100000 LOOP PERFORM FROM facts LIMIT 2; END LOOP; END'")
    statement, scan = profile.one("SELECT FROM facts"), profile.one("Seq Scan on facts")
    assert (statement.loops, statement.rows, scan.loops, scan.rows) == (100000, 200000, 100000, 200000)
    assert min(row.error_ms for row in (statement, scan, profile.one("Start-up"))) > 0
    assert session.value("SELECT scripted_reads()") < 4 * 100000


@pytest.mark.parametrize("prefix", ["", "EXPLAIN ANALYZE "])
def test_triggers_of_relations_that_are_opened_on_the_way(db, prefix):
    """Each fires before we have seen its relation: one in a partition, and one at the end of a cascade."""
    define(db, "own()", "DECLARE done text := pg_sleep(0.03); BEGIN RETURN new; END", "trigger")
    define(
        db,
        "inner_one()",
        "PERFORM pg_sleep(0.02); DECLARE done text := pg_sleep(0.03); BEGIN RETURN old; END",
        "trigger",
    )
    db.run(
        """CREATE TEMP TABLE p (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TEMP TABLE p1 PARTITION OF p DEFAULT;
        CREATE TEMP TABLE c (id int REFERENCES p ON DELETE CASCADE);
        CREATE TRIGGER routed BEFORE INSERT ON p1 FOR EACH ROW EXECUTE FUNCTION pg_temp.own();
        CREATE TRIGGER reached AFTER DELETE ON c FOR EACH ROW EXECUTE FUNCTION pg_temp.inner_one()"""
    )
    profile = profile_of(db, f"{prefix}INSERT INTO p VALUES (1), (2), (3)")
    routed = profile.one("Trigger routed")
    assert (routed.loops, routed.parent) == (3, profile.one("Insert on p").id) and routed.total_ms >= 88

    profile = profile_of(db, f"INSERT INTO c TABLE p; {prefix}DELETE FROM p")
    reached, sleep = profile.one("Trigger reached"), profile.one("SELECT pg_sleep")
    assert (reached.loops, sleep.loops, profile.outer(sleep)) == (3, 3, reached)
    assert reached.total_ms - sleep.total_ms >= 88 and sleep.total_ms >= 58


def test_late_triggers_statement_is_not_taken_from_the_insert(db):
    define(db, "late()", "PERFORM pg_sleep(0.1); RETURN new", "trigger")
    db.run(
        """CREATE TEMP TABLE p (id int CHECK (meddler_doze(50000, 0, id))) PARTITION BY LIST (id);
        CREATE TEMP TABLE p0 PARTITION OF p DEFAULT; CREATE TEMP TABLE p3 PARTITION OF p FOR VALUES IN (3);
        CREATE TRIGGER late BEFORE INSERT ON p3 FOR EACH ROW EXECUTE FUNCTION pg_temp.late()"""
    )
    profile = profile_of(db, "INSERT INTO p VALUES (1), (2), (3)")
    assert profile.one("Insert on p").self_ms >= 148 and profile.one("Trigger late").total_ms >= 99
