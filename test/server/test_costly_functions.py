"""A costly function in a node's filter, its output or an aggregate's argument has a row of its own in the profile."""

import time

import psycopg2
import pytest

import sleepers
from harness import PARALLEL, Cluster
from plans import assert_sound, wait_until
from profiles import ALL, Profile, last_profile, note, profile_of, profile_of_failure, report, running, watch_until
from sleepers import assert_has_sleeps, slept_ms

SCHEMA = """
CREATE EXTENSION pg_tsc_instr;
CREATE TABLE few AS SELECT g AS id, g % 3 AS a FROM generate_series(1, 20) g;
CREATE TABLE many AS SELECT g AS id, g % 3 AS a FROM generate_series(1, 100000) g;
CREATE TABLE parts (id int) PARTITION BY HASH (id);
CREATE FUNCTION steady(int, int) RETURNS int AS 'sleepy', 'sleepy_call' LANGUAGE C STABLE STRICT PARALLEL SAFE;
CREATE FUNCTION cheap(int, int) RETURNS int AS 'sleepy', 'sleepy_call' LANGUAGE C COST 0.5;
ANALYZE few, many;
"""
SETTINGS = ["autovacuum = off", "jit = off", "max_parallel_workers_per_gather = 0", "max_worker_processes = 16"]
JIT_NOTE = "includes functions that JIT hides"
SPILL_NOTE = "includes functions called after the spill"


def start_server(name, *settings):
    with Cluster(name, [*SETTINGS, *settings]) as server:
        with server.connect() as session:
            session.run(sleepers.SCHEMA + SCHEMA)
            for i in range(5):
                session.run(f"CREATE TABLE part{i} PARTITION OF parts FOR VALUES WITH (MODULUS 5, REMAINDER {i})")
            session.run("INSERT INTO parts SELECT generate_series(1, 5000)")
        yield server


@pytest.fixture(scope="module")
def cluster():
    yield from start_server("costly_functions")


@pytest.fixture(scope="module")
def preloaded_cluster():
    yield from start_server("costly_functions_preloaded", "shared_preload_libraries = pg_tsc_instr")


@pytest.fixture
def session(connect):
    return connect(options=ALL)


def function_calls(profile):
    """Returns (caller, function, calls) for each function's row."""
    return [(profile.by_id[row.parent].label, row.label, row.loops) for row in profile.rows if row.kind == "function"]


# Each query calls sleepy(), or its stable twin, 20 times from this node.
SLEEP = "sleepy(id, 4000)"
PLACES = {
    "filter": (f"SELECT count(*) FROM few WHERE {SLEEP} > 10", "Seq Scan on few"),
    "output": (f"SELECT {SLEEP} FROM few", "Seq Scan on few"),
    "both": (f"SELECT {SLEEP} FROM few WHERE id <= 10 AND {SLEEP} > 0", "Seq Scan on few"),
    "one-time filter": (
        "SELECT (SELECT 1 FROM many WHERE steady(few.id, 4000) < 0) FROM few",
        "Result",
    ),
    "join filter": (
        "SELECT count(*) FROM few a JOIN few b ON a.id = b.id AND sleepy(a.a + b.a, 4000) >= 0",
        "Hash Join",
    ),
    "aggregate": (f"SELECT sum({SLEEP}) FROM few", "Aggregate"),
    "hashed aggregate": (f"SELECT sum({SLEEP}) FROM few GROUP BY a", "HashAggregate"),
    "aggregate's filter": (f"SELECT count(*) FILTER (WHERE {SLEEP} > 5) FROM few", "Aggregate"),
    "window": ("SELECT sum(steady(id, 4000)) OVER (ORDER BY id) FROM few", "WindowAgg"),
    "set": (f"SELECT generate_series(1, {SLEEP}) FROM few", "ProjectSet"),
    "subplan": ("SELECT (SELECT sleepy(o.id, 4000) FROM few i WHERE i.id = o.id) FROM few o", "Seq Scan on few i"),
}


@pytest.mark.parametrize("place", PLACES)
def test_each_place(session, place):
    sql, node = PLACES[place]
    profile = profile_of(session, sql)
    ((caller, name, calls),) = function_calls(profile)
    assert (caller, calls) == (node, 20) and name in sql
    assert_has_sleeps(profile.one(name), slept_ms(session), profile)


@pytest.mark.parametrize("mode", ["auto", "tsc", "system", "sampled"])
def test_a_function_that_is_called_often(session, mode):
    session.set_mode(mode)
    session.set({"pg_tsc_instr.sample_interval": 0.2})
    profile = profile_of(session, "SELECT count(*) FROM many WHERE sleepy(a, (id % 50 = 0)::int * 50) = 0")
    assert function_calls(profile) == [("Seq Scan on many", "sleepy", 100000)]
    assert_has_sleeps(profile.one("sleepy"), slept_ms(session), profile)
    if mode == "sampled":
        assert profile.one("sleepy").error_ms > 0


def test_which_functions_are_costly(session):
    sql = "SELECT md5(id::text), to_tsvector(id::text), steady(nullif(a, 0), 0), cheap(a, 0), pg_sleep(0) FROM few"
    sql += " WHERE id > 0 OR sleepy(id, 0) > 0"
    assert function_calls(profile_of(session, sql)) == [
        ("Seq Scan on few", "to_tsvector", 20),
        ("Seq Scan on few", "steady", 14),
    ]


def test_a_recheck(session):
    session.run(
        """CREATE TEMP TABLE words AS SELECT to_tsvector('simple', 'a b') AS v FROM few;
        CREATE INDEX ON words USING gist (v); ALTER FUNCTION ts_match_vq COST 10; SET enable_seqscan = off"""
    )
    for scan in ("Index Scan", "Bitmap Heap Scan"):
        session.set({"enable_indexscan": scan == "Index Scan", "enable_bitmapscan": scan != "Index Scan"})
        ((caller, name, calls),) = function_calls(profile_of(session, "SELECT * FROM words WHERE v @@ 'a'::tsquery"))
        assert caller.startswith(scan) and (name, calls) == ("ts_match_vq", 20)


def test_explain_counts_the_function_in_its_node(connect):
    session = connect()
    plan = session.explain(f"SELECT {SLEEP} FROM few")
    profile = last_profile(session)
    assert_sound(plan)
    assert function_calls(profile) == [("Seq Scan on few", "sleepy", 20)]
    assert plan["Plan"]["Actual Total Time"] >= 0.98 * slept_ms(session)


def test_a_prepared_statement_and_a_cursor(session):
    session.run("PREPARE p AS SELECT sleepy(id, 0) FROM few")
    for _ in range(3):
        assert function_calls(profile_of(session, "EXECUTE p")) == [("Seq Scan on few", "sleepy", 20)]
    session.run("BEGIN; DECLARE c CURSOR FOR SELECT sleepy(id, 0) FROM few; FETCH 3 FROM c; FETCH 4 FROM c")
    assert function_calls(Profile(session)) == [("Seq Scan on few", "sleepy", 7)]
    session.run("SET pg_tsc_instr.profile = off")
    assert session.run("FETCH 2 FROM c") == [(8,), (9,)]


def test_what_a_function_runs_stands_under_it(session):
    inner = "SELECT max(sleepy(id, 0))::text::tsquery, null::tsquery FROM few"
    profile = profile_of(session, f"SELECT ts_rewrite(id::text::tsquery, '{inner}') FROM few WHERE id = 1")
    outer, function, statement, *rest = profile.path(profile.one("sleepy"))
    assert (outer, function, rest) == ("Seq Scan on few", "ts_rewrite", ["Aggregate", "sleepy"])
    assert statement.startswith("SELECT max(sleepy(id, $1))")


def test_track_functions_counts_as_before(session):
    session.run("SET track_functions = 'all'; BEGIN")
    assert function_calls(profile_of(session, "SELECT steady(id, 0) FROM few")) == [("Seq Scan on few", "steady", 20)]
    assert session.value("SELECT calls FROM pg_stat_xact_user_functions WHERE funcname = 'steady'") == 20


def test_an_error_inside_a_function(session):
    sql = "SELECT sleepy(id, 5 - id) FROM few"
    profile = profile_of_failure(session, sql, psycopg2.errors.DataException)
    assert profile.active()[1:] == ["Seq Scan on few", "sleepy"] and profile.one("sleepy").loops == 6

    block = f"DO $$ BEGIN PERFORM {sql[7:]}; EXCEPTION WHEN data_exception THEN PERFORM pg_sleep(0.05); END $$"
    profile = profile_of(session, block)
    assert profile.one("sleepy") not in profile.callers(profile.one("SELECT pg_sleep"))
    assert profile.one("SELECT pg_sleep").total_ms >= 49


def test_jit_hides_functions_and_says_so(session):
    session.set({"jit": "on", "jit_above_cost": 0})
    if not session.value("SELECT pg_jit_available()"):
        pytest.skip("this server has no JIT")
    profile = profile_of(session, f"SELECT count(*) FROM few WHERE {SLEEP} > 0")
    assert function_calls(profile) == [] and profile.one("Seq Scan").self_ms >= 75
    assert JIT_NOTE in note(session, "Seq Scan") and JIT_NOTE not in note(session, "Aggregate")

    session.run("SELECT count(*) FROM parts WHERE sleepy(id, 1) > 0")
    assert JIT_NOTE in next(
        " ".join(row.note.split()) for row in report(session) if "5 partitions of parts" in row.node
    )

    session.set({"jit_expressions": "off"})
    assert function_calls(profile_of(session, "SELECT sleepy(id, 0) FROM few")) == [("Seq Scan on few", "sleepy", 20)]
    assert JIT_NOTE not in note(session, "Seq Scan")


def test_a_spill_hides_functions_and_says_so(session):
    sql = "SELECT count(*) FROM (SELECT sum(sleepy(a, 0)) AS s FROM many GROUP BY id) t WHERE s > 0"
    session.set({"enable_sort": "off", "work_mem": "64MB"})
    assert function_calls(profile_of(session, sql)) == [("HashAggregate", "sleepy", 100000)]
    assert SPILL_NOTE not in note(session, "HashAggregate")
    session.set({"work_mem": "256kB"})
    assert profile_of(session, sql).one("sleepy").loops < 100000 and SPILL_NOTE in note(session, "HashAggregate")


@pytest.mark.parametrize("leader_works", [True, False])
@pytest.mark.parametrize("explain", ["", "EXPLAIN ANALYZE "])
@pytest.mark.parametrize("server", ["cluster", "preloaded_cluster"])
def test_parallel_workers(request, server, explain, leader_works):
    options = "-c session_preload_libraries=pg_tsc_instr " + ("" if explain else ALL)
    with request.getfixturevalue(server).connect(options=options) as session:
        session.set(PARALLEL | {"parallel_leader_participation": leader_works})
        session.set_mode("system")
        session.run(
            explain + "SELECT sum(steady(a, 0)) FROM many WHERE sleepy(id, (id % 2500 = 0)::int * 10000) > 50000"
        )
        profile = Profile(session)
        assert "processes" in note(session, "Parallel Seq Scan")
    assert sorted(function_calls(profile)) == [
        ("Parallel Seq Scan on many", "sleepy", 100000),
        ("Partial Aggregate", "steady", 50000),
    ]

    # The workers' accounts are out of reach, so the bounds are the 40 sleeps, and a node that has few or none of them.
    function, scan = profile.one("sleepy"), profile.one("Parallel Seq Scan")
    assert 0.99 * 400 <= function.self_ms <= scan.total_ms <= 3 * 1.01 * profile.top.total_ms, profile
    assert 0 < scan.self_ms <= 0.4 * function.self_ms, profile


def test_parallel_workers_estimates(session):
    session.set(PARALLEL | {"parallel_leader_participation": "off", "pg_tsc_instr.sample_interval": 0.2})
    session.set_mode("sampled")
    session.run("SELECT count(*) FROM many WHERE sleepy(id, (id % 50 = 0)::int * 200) < 0")
    profile = Profile(session)
    function, scan = profile.one("sleepy"), profile.one("Parallel Seq Scan")
    assert function.loops == 100000 and function.error_ms > 0 and scan.error_ms > 0, profile
    assert function.self_ms + 2 * function.error_ms >= 400 and scan.self_ms <= 0.4 * function.self_ms, profile


def test_a_watcher_sees_the_function(preloaded_cluster):
    with preloaded_cluster.connect(options=ALL) as session, preloaded_cluster.connect() as watcher:
        session.set(PARALLEL | {"parallel_leader_participation": "off"})
        with running(session, "SELECT count(*) FROM many WHERE sleepy(id, 20000) > 0"):
            profile = watch_until(watcher, session.pid, lambda p: any(row.loops >= 10 for row in p.all("sleepy")))
    assert profile.one("sleepy").self_ms >= 0.8 * profile.one("Parallel Seq Scan").total_ms


def test_a_quick_function_has_all_its_calls_and_its_rare_sleeps(session):
    session.run("SET pg_tsc_instr.mode = sampled")
    naps = "CASE WHEN g > 2000000 AND g % 250000 = 0 THEN 40000 ELSE 0 END"
    sql = f"SELECT sum(steady(g, 0)) FROM (SELECT generate_series(1, 3000000) g) s WHERE sleepy(g, {naps}) % 3 = 0"
    for _ in range(2):
        profile = profile_of(session, sql)
        calls = {name: loops for _, name, loops in function_calls(profile)}
        ms, row, other = slept_ms(session), profile.one("sleepy"), profile.one("steady")
        assert calls == {"sleepy": 3000000, "steady": 1000000}
        assert 0.9 * ms <= row.waits["Timeout:PgSleep"] <= 1.1 * ms + 10 and row.self_ms >= 0.9 * ms, profile
        assert "Timeout:PgSleep" not in (other.waits or {}) and other.self_ms < row.self_ms - 0.5 * ms, profile


def test_a_quick_function_that_is_cancelled_in_a_long_call_has_that_time(session, connect):
    session.run("SET pg_tsc_instr.mode = sampled")
    session.run("CREATE FUNCTION doze(float8) RETURNS void LANGUAGE internal COST 10 AS 'pg_sleep'")
    sql = "SELECT count(doze(CASE WHEN g = 2000000 THEN 60 ELSE 0 END)) FROM (SELECT generate_series(1, 2000000) g) s"
    other = connect()
    with running(session, sql):
        wait_until(
            lambda: other.run("SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND pid = %s", session.pid)
        )
        time.sleep(0.3)
    profile = last_profile(session)
    assert profile.active()[-1] == "doze" and profile.one("doze").waits["Timeout:PgSleep"] >= 250, profile
