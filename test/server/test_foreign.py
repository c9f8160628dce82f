"""No tick reaches code that may not expect one, by whatever route, and all other code keeps its sampling.

The foreign code here sleeps, and says in a NOTICE whether a signal woke it. See modules/outsider.c.
"""

import pytest

from harness import AUTO_EXPLAIN, PARALLEL, find
from plans import assert_exact, assert_sampled, assert_slept, assert_sound, estimate_notices, pauses

COUNT = "SELECT count(*) FROM facts"
UNDISTURBED = {"function": "undisturbed"}
INTERRUPTED = {"function": "interrupted"}

PERL = """my (undef, $left) = select(undef, undef, undef, 0.01);
    elog(NOTICE, 'pause in function: ' . ($left > 0 ? 'interrupted' : 'undisturbed'));"""
PYTHON = """import ctypes
plpy.notice('pause in function: ' + ('interrupted' if ctypes.CDLL(None).poll(None, 0, 10) else 'undisturbed'))
"""


def c_bodies(volatility):
    pause, after = (f"LANGUAGE C {volatility} AS 'outsider', 'outsider_{name}'" for name in ("pause", "pause_after"))
    return pause, pause, after


# A function that pauses, a trigger that does, and a function that first runs the query in its argument.
BODIES = {
    "volatile_c": c_bodies("VOLATILE"),
    "immutable_c": c_bodies("IMMUTABLE"),
    "plperl": (
        f"LANGUAGE plperl AS $$ {PERL} 1 $$",
        f"LANGUAGE plperl AS $$ {PERL} return $$",
        f"LANGUAGE plperl AS $$ spi_exec_query($_[0]); {PERL} 1 $$",
    ),
    "plpython3u": (
        f"LANGUAGE plpython3u AS $$\n{PYTHON}return True $$",
        f"LANGUAGE plpython3u AS $$\n{PYTHON}$$",
        f"LANGUAGE plpython3u AS $$\nplpy.execute(args[0])\n{PYTHON}return True $$",
    ),
}
FOREIGN = ["volatile_c", "plperl", "plpython3u"]

OBJECTS = """
CREATE FUNCTION pause(int) RETURNS bool PARALLEL SAFE {0};
CREATE FUNCTION pause_as_owner(int) RETURNS bool SECURITY DEFINER {0};
CREATE FUNCTION pause_with_setting(int) RETURNS bool SET work_mem = '1MB' {0};
CREATE FUNCTION pause_step(bool, int) RETURNS bool {0};
CREATE FUNCTION pause_trigger() RETURNS trigger {1};
CREATE FUNCTION pause_after(text, int) RETURNS bool {2};

CREATE FUNCTION by_sql(int) RETURNS bool LANGUAGE sql AS 'SELECT pause($1) OFFSET 0';
CREATE FUNCTION by_plpgsql(int) RETURNS bool LANGUAGE plpgsql PARALLEL SAFE AS 'BEGIN RETURN pause($1); END';
CREATE FUNCTION by_owner(int) RETURNS bool LANGUAGE plpgsql SECURITY DEFINER AS 'BEGIN RETURN pause($1); END';
CREATE AGGREGATE pause_over(int) (SFUNC = pause_step, STYPE = bool);
CREATE DOMAIN patient AS int CHECK (pause(VALUE));
CREATE FUNCTION by_variable(int) RETURNS bool LANGUAGE plpgsql AS 'DECLARE v patient = $1; BEGIN RETURN true; END';
CREATE TYPE box_of AS (id int);
CREATE FUNCTION pause_cast(box_of) RETURNS bool {0};
CREATE CAST (box_of AS bool) WITH FUNCTION pause_cast;

CREATE TABLE with_default (id int, paused bool DEFAULT pause(pg_backend_pid()));
CREATE TABLE with_check (id int CHECK (pause(id)));
CREATE TABLE with_before (id int);
CREATE TABLE with_after (id int);
CREATE TABLE with_deferred (id int);
CREATE TRIGGER pause BEFORE INSERT ON with_before FOR EACH ROW EXECUTE FUNCTION pause_trigger();
CREATE TRIGGER pause AFTER INSERT ON with_after FOR EACH ROW EXECUTE FUNCTION pause_trigger();
CREATE CONSTRAINT TRIGGER pause AFTER INSERT ON with_deferred INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION pause_trigger();
"""


def late(condition):
    """A query that evaluates the condition once, when its scan has long been hot."""
    return f"{COUNT} WHERE id <> 15000 OR {condition}"


def late_insert(table):
    return f"INSERT INTO {table} SELECT id FROM (SELECT id FROM facts OFFSET 0) s WHERE id = 15000"


ROUTES = {
    "direct": late("pause(id)"),
    "security definer": late("pause_as_owner(id)"),
    "set clause": late("pause_with_setting(id)"),
    "sql": late("by_sql(id)"),
    "plpgsql": late("by_plpgsql(id)"),
    "plpgsql, security definer": late("by_owner(id)"),
    "inner statement": late("run('SELECT pause(id) FROM dims LIMIT 1')"),
    "outer statement": late(f"pause_after('{COUNT}', id)"),
    "aggregate": late("(SELECT pause_over(facts.id + d.id) FROM dims d WHERE d.id = 1)"),
    "domain": late("id::patient > 0"),
    "domain of a variable": late("by_variable(id)"),
    "cast": late("ROW(id)::box_of::bool"),
    "default": late_insert("with_default"),
    "check": late_insert("with_check"),
    "before trigger": late_insert("with_before"),
    "after trigger": late_insert("with_after"),
}


def require_extension(session, name):
    if not session.run("SELECT 1 FROM pg_available_extensions WHERE name = %s", name):
        pytest.skip(f"the server has no {name}")
    session.run(f"CREATE EXTENSION IF NOT EXISTS {name} SCHEMA {'pg_catalog' if name in BODIES else 'public'}")


def use(session, language):
    """Puts OBJECTS, in this language, on the session's search path."""
    session.set({"search_path": f"{language}, public"})
    if session.value("SELECT to_regnamespace(%s)", language) is None:
        if not language.endswith("_c"):
            require_extension(session, language)
        session.run(f"CREATE SCHEMA {language}; {OBJECTS.format(*BODIES[language])}")


def explained(session, sql):
    session.set({"pg_tsc_instr.mode": "auto", "auto_explain.log_min_duration": -1})
    session.explain(sql)
    return pauses(session)


def logged(session, sql):
    session.set(AUTO_EXPLAIN | {"pg_tsc_instr.mode": "sampled"})
    session.run(sql)
    return pauses(session)


@pytest.mark.parametrize("language", FOREIGN)
@pytest.mark.parametrize("route", ROUTES)
def test_route(db, route, language):
    """The second run finds in the session's caches what the first looked up."""
    use(db, language)
    for execute in (explained, logged):
        assert execute(db, ROUTES[route]) == UNDISTURBED
        assert "pause" in db.status()["why_exact"]


@pytest.mark.parametrize("route", ROUTES)
def test_route_would_be_reached_by_ticks(db, route):
    use(db, "immutable_c")
    assert explained(db, ROUTES[route]) == INTERRUPTED
    assert db.status()["why_exact"] is None


@pytest.mark.parametrize("language, volatility", [("volatile_c", "STABLE"), ("plperl", "IMMUTABLE")])
def test_only_immutable_c_is_trusted(db, language, volatility):
    use(db, language)
    db.run(f"CREATE FUNCTION pg_temp.other(int) RETURNS bool {BODIES[language][0]}")
    db.run(f"ALTER FUNCTION pg_temp.other {volatility}")
    assert explained(db, late("pg_temp.other(id)")) == UNDISTURBED


def test_altered_function_is_judged_again(db):
    db.run(f"CREATE FUNCTION pg_temp.other(int) RETURNS bool {BODIES['immutable_c'][0]}")
    assert explained(db, late("pg_temp.other(id)")) == INTERRUPTED
    db.run("ALTER FUNCTION pg_temp.other VOLATILE")
    assert explained(db, late("pg_temp.other(id)")) == UNDISTURBED


@pytest.mark.parametrize("language", [*FOREIGN, "immutable_c"])
@pytest.mark.parametrize("call", ["pause(id)", "by_plpgsql(id)"])
def test_in_a_worker(db, call, language):
    use(db, language)
    db.set(PARALLEL | {"parallel_leader_participation": "off", "pg_tsc_instr.mode": "sampled"})
    assert find(db.explain(f"SELECT count(*) FROM big WHERE id <> 900000 OR {call}"), "Gather")["Workers Launched"] > 0
    assert pauses(db) == (UNDISTURBED if language in FOREIGN else INTERRUPTED)


def test_stored_results_do_not_change(db):
    require_extension(db, "plperl")
    db.run(
        "CREATE FUNCTION pg_temp.remaining() RETURNS float8 LANGUAGE plperl"
        " AS 'my (undef, $left) = select(undef, undef, undef, 0.02); $left'; CREATE TEMP TABLE kept (remaining float8)"
    )
    db.set_mode("sampled")
    db.explain("INSERT INTO kept SELECT pg_temp.remaining() FROM (TABLE facts OFFSET 0) s WHERE id % 10000 = 0")
    assert db.run("TABLE kept") == [(0,), (0,)]


def test_perl_block_and_procedure(db):
    require_extension(db, "plperl")
    db.run(f"CREATE PROCEDURE pg_temp.pause() LANGUAGE plperl AS $$ {PERL} $$")
    for statement in (f"DO LANGUAGE plperl $$ {PERL} $$", "CALL pg_temp.pause()"):
        for execute in (explained, logged):
            assert execute(db, late(f"run($run$ {statement} $run$)")) == UNDISTURBED


# Statements to run one by one, with every plan sampled and profiled.
SEQUENCES = {
    "lookup cached by the transaction": ["BEGIN", "SELECT by_plpgsql(1)", late("by_plpgsql(id)")],
    "lookup cached before a rollback": [
        "BEGIN; SAVEPOINT s",
        "SELECT by_plpgsql(1)",
        "ROLLBACK TO s",
        ROUTES["plpgsql"],
    ],
    "lookup made in mode off": [
        "BEGIN; SET pg_tsc_instr.mode = off",
        "SELECT by_plpgsql(1)",
        "SET pg_tsc_instr.mode = sampled",
        late("by_plpgsql(id)"),
    ],
    "cursor": ["BEGIN", "DECLARE c CURSOR FOR " + late("pause(id)"), COUNT, "FETCH c"],
    "cursor held at the commit": ["BEGIN", "DECLARE c CURSOR WITH HOLD FOR " + late("pause(id)"), "COMMIT"],
    "prepared statement": ["PREPARE p AS " + late("pause(id)"), "EXECUTE p", "EXECUTE p"],
    "block that commits": [
        f"DO $$ BEGIN FOR i IN 1..2 LOOP PERFORM ({COUNT}); IF pause(i) THEN COMMIT; END IF; END LOOP; END $$"
    ],
    "loop whose query outlives a commit": [
        f"DO $$ DECLARE r record; BEGIN FOR r IN {late('pause(id)')} LOOP COMMIT; END LOOP; END $$"
    ],
    "deferred trigger": ["SET pg_tsc_instr.sample_interval = 2", "INSERT INTO with_deferred VALUES (1)"],
    "shot left by the last statement": ["SET pg_tsc_instr.sample_interval = 2", "TABLE dims; SELECT pause(1)"],
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_across_statements(db, name):
    use(db, "volatile_c")
    db.set(AUTO_EXPLAIN | {"pg_tsc_instr.mode": "sampled", "pg_tsc_instr.profile": "all"})
    for statement in SEQUENCES[name]:
        db.run(statement)
    assert pauses(db) == UNDISTURBED


@pytest.mark.parametrize("ending", ["COMMIT", "ROLLBACK"])
def test_sighting_lasts_to_the_end_of_the_transaction(db, ending):
    use(db, "volatile_c")
    db.set_mode("sampled")
    db.run("BEGIN; SELECT pause(1)")
    db.explain(COUNT)
    assert_exact(db)
    assert "pause" in db.status()["why_exact"] and estimate_notices(db) == []
    db.run(ending)
    db.explain(COUNT)
    assert_sampled(db)


def test_sighting_outlasts_a_commit_within_the_statement(db):
    use(db, "volatile_c")
    logged(db, f"DO $$ BEGIN PERFORM pause(1); COMMIT; PERFORM ({COUNT}); END $$")
    assert_exact(db)


def test_earlier_estimates_stand(db):
    use(db, "volatile_c")
    db.set_mode("sampled")
    plan = db.explain("SELECT count(*) FROM big WHERE id <> 900000 OR by_plpgsql(id) AND nap(0.05)")
    assert_sound(plan)
    assert_slept(find(plan, "big"), 50)
    assert find(plan, "big")["Actual Rows"] == 1000000 and len(estimate_notices(db)) == 1
    status = db.status()
    assert status["last_query_mode"] == "sampled" and "pause" in status["why_exact"]


@pytest.mark.parametrize(
    "statements",
    [
        ["BEGIN", "SELECT by_plpgsql(1)", "LOAD 'pg_tsc_instr'", "EXPLAIN ANALYZE " + late("by_plpgsql(id)"), "COMMIT"],
        [f"SELECT by_plpgsql(1), run('LOAD ''pg_tsc_instr'''), run('EXPLAIN ANALYZE {late('by_plpgsql(id)')}')"],
    ],
    ids=["in a transaction", "in a statement"],
)
def test_library_loaded_after_the_lookup(connect, statements):
    session = connect("", "-c pg_tsc_instr.mode=sampled -c pg_tsc_instr.sample_interval=0.1")
    use(session, "volatile_c")
    for statement in statements:
        session.run(statement)
    assert pauses(session) == UNDISTURBED
    session.explain(COUNT)
    assert_sampled(session)


def test_library_loaded_by_a_statement_of_its_own_samples_at_once(connect):
    session = connect("")
    session.run("LOAD 'pg_tsc_instr'")
    session.explain("SELECT count(*) FROM big")
    assert_sampled(session)


@pytest.mark.parametrize("mode", ["tsc", "off"])
def test_compare(db, mode):
    use(db, "volatile_c")
    db.set_mode(mode)
    db.run("SELECT * FROM pg_tsc_compare(%s, 1)", late("by_plpgsql(id)"))
    assert pauses(db) == UNDISTURBED


SCAN = ["planning", "start", "scan"]


@pytest.mark.parametrize(
    "sql, places",
    [
        (late("EXISTS (TABLE outside)"), SCAN),
        (late("run('TABLE outside')"), SCAN),
        (late("run('TABLE routed')"), SCAN),
        (late("run('EXECUTE scan')"), ["start", "scan"]),
        (late_insert("outside"), ["insert"]),
        (late_insert("routed"), ["routing", "insert"]),
    ],
    ids=["scan", "inner scan", "partition", "cached plan", "insert", "routed insert"],
)
def test_foreign_table(db, sql, places):
    """The wrapper's handler is looked up once in a session, so that must not be what gives it away."""
    db.run("PREPARE scan AS TABLE outside; EXECUTE scan; INSERT INTO routed VALUES (15000)")
    pauses(db)
    for execute in (explained, logged):
        assert execute(db, sql) == dict.fromkeys(places, "undisturbed")
        assert "outside" in db.status()["why_exact"]


@pytest.mark.parametrize("sql", ["SELECT FROM facts", late("run('SELECT FROM dims')")], ids=["outer", "inner"])
def test_custom_scan(db, sql):
    db.set({"custom_scan.enabled": "on", "custom_scan.pause": "on"})
    for execute in (explained, logged):
        assert execute(db, sql) == {"start": "undisturbed", "scan": "undisturbed"}
        assert "custom scan" in db.status()["why_exact"]


FUNCTION = "CREATE FUNCTION pg_temp.f(int) RETURNS int "

# The extension that each needs, its set-up, and a condition.
HARMLESS = {
    "internal": (None, FUNCTION + "LANGUAGE internal AS 'int4abs'", "pg_temp.f(id) > 0"),
    "sql": (None, FUNCTION + "LANGUAGE sql AS 'SELECT $1 OFFSET 0'", "pg_temp.f(id) > 0"),
    "plpgsql": (None, None, "nap(0) AND run('DO $$ BEGIN END $$')"),
    "security definer": (None, FUNCTION + "LANGUAGE sql SECURITY DEFINER AS 'SELECT 1'", "pg_temp.f(id) > 0"),
    "snowball": (None, None, "to_tsvector('english', note) IS NULL"),
    "ours": (None, None, "id > 0 OR pg_tsc_cycles() > 0"),
    "contrib": (None, None, "postgres_fdw_disconnect_all()"),
    "postgres_fdw": (None, None, "EXISTS (TABLE remote0)"),
    "file_fdw": (
        "file_fdw",
        "CREATE SERVER files FOREIGN DATA WRAPPER file_fdw;"
        "CREATE FOREIGN TABLE version (major int) SERVER files OPTIONS (filename 'PG_VERSION')",
        "EXISTS (TABLE version)",
    ),
    "local partition of a table with a foreign one": (
        None,
        "CREATE TABLE inside PARTITION OF routed FOR VALUES IN (1)",
        "EXISTS (SELECT FROM routed WHERE id = 1)",
    ),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_code_keeps_its_sampling(db, name):
    extension, setup, condition = HARMLESS[name]
    if extension:
        require_extension(db, extension)
    db.run(setup or "SELECT 1")
    db.set_mode("sampled")
    db.explain(late(condition))
    assert_sampled(db)


@pytest.mark.parametrize(
    "statement, outcome",
    [
        ("CREATE INDEX ON one (pause(id))", UNDISTURBED),
        ("ALTER TABLE one ADD CHECK (pause(id))", UNDISTURBED),
        ("DO $$ BEGIN ALTER TABLE one ADD CHECK (pause(id)); END $$", UNDISTURBED),
        ("DO $$ BEGIN PERFORM pause(id) FROM one; END $$", INTERRUPTED),
        ("CALL pg_temp.pause_once(1)", INTERRUPTED),
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_utility_statements(db, statement, outcome, nested):
    """Core's own sleeps, such as vacuum's delays, end at a signal. A function that we trust stands in for them."""
    use(db, "immutable_c")
    db.run("CREATE TEMP TABLE one AS SELECT 1 AS id")
    db.run("CREATE PROCEDURE pg_temp.pause_once(int) LANGUAGE plpgsql AS 'BEGIN IF pause($1) THEN END IF; END'")
    db.run("SET pg_tsc_instr.profile = 'all'")
    if nested:
        db.explain(late(f"run($run$ {statement} $run$)"))
    else:
        db.run(f"{COUNT}; {statement}")
    assert pauses(db) == outcome


@pytest.mark.parametrize("statement", ["ANALYZE watched", "DROP TABLE missing"])
def test_ticks_return_after_a_utility_statement(db, statement):
    use(db, "immutable_c")
    block = f"DO $$ BEGIN {statement}; EXCEPTION WHEN undefined_table THEN END $$"
    assert explained(db, late(f"run('{block}') AND pause(id)")) == INTERRUPTED
    steps = f"CASE id WHEN 15000 THEN run('{block}') WHEN 900000 THEN pause(id) ELSE true END"
    assert logged(db, f"SELECT count(*) FROM big WHERE {steps}") == INTERRUPTED


@pytest.mark.parametrize("profile", ["off", "all"])
@pytest.mark.parametrize("sql", ["CREATE TEMP TABLE made AS {}", "COPY ({}) TO '/dev/null'"])
def test_plan_inside_a_utility_statement_is_sampled(db, sql, profile):
    db.set({"pg_tsc_instr.profile": profile})
    logged(db, sql.format(COUNT))
    assert_sampled(db)
