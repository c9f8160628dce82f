"""Extensions with plan nodes, index methods, planner hooks or plugins of their own, where the server has them.

scripts/debian-server 18 has them all. docs/loading.md names them.
"""

from pathlib import Path

import pytest

import sleepers
from harness import Cluster, find, library, nodes, total_ms
from histories import reader_of
from plans import assert_same_as_core, assert_sampled, assert_slept, assert_sound, wait_until, worker_pid
from profiles import Profile, last_profile, profile_of, waiting

# Each extension's library.
NEIGHBOURS = {
    "timescaledb": "timescaledb",
    "postgis": "postgis-3",
    "vector": "vector",
    "pg_hint_plan": "pg_hint_plan",
    "pg_wait_sampling": "pg_wait_sampling",
    "plpgsql_check": "plpgsql_check",
    "plprofiler": "plprofiler",
}
SETTINGS = [
    "jit = off",
    "autovacuum = off",
    "max_parallel_workers_per_gather = 0",
    "max_worker_processes = 16",
    "timescaledb.telemetry_level = off",
    "pg_tsc_instr.profile = all",
    "pg_tsc_instr.sample_interval = 0.2",
]

WORK = """CREATE FUNCTION work() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    FOR i IN 1..3000 LOOP
        PERFORM FROM t WHERE id = i;
    END LOOP;
    PERFORM pg_sleep(0.05);
END $$"""


@pytest.fixture(scope="module", params=["first", "last"])
def order(request):
    return request.param


@pytest.fixture
def beside(order, request):
    """Starts a server that preloads one neighbour, with this library first or last, and returns a session."""

    def start(extension):
        if not Path(library(NEIGHBOURS[extension])).exists():
            pytest.skip(f"this server has no {extension}")
        names = ["pg_tsc_instr", NEIGHBOURS[extension]][:: 1 if order == "first" else -1]
        settings = [f"shared_preload_libraries = '{','.join(names)}'", *SETTINGS]
        cluster = Cluster(f"{request.node.originalname}_{order}", settings)
        request.addfinalizer(cluster.__exit__)
        session = cluster.connect()
        request.addfinalizer(session.__exit__)
        session.run(f"CREATE EXTENSION {extension}; CREATE EXTENSION pg_tsc_instr")
        session.run("CREATE TABLE t AS SELECT generate_series(1, 200000) AS id; ALTER TABLE t ADD PRIMARY KEY (id)")
        session.run("VACUUM FREEZE ANALYZE t")
        wait_until(lambda: worker_pid(session))
        session.cluster = cluster
        return session

    return start


def assert_sampled_like_any_other(session, sql):
    """The result and the plan's counts are stock's, and its times are estimates."""
    session.set_mode("off")
    expected = session.run(sql)
    for mode in ("auto", "sampled"):
        session.set_mode(mode)
        assert session.run(sql) == expected
    assert_same_as_core(session, lambda: session.explain(sql), ["auto", "tsc", "sampled"])
    session.set_mode("sampled")
    plan = session.explain(sql)
    assert_sampled(session)
    return plan, last_profile(session)


def test_timescaledb(beside):
    session = beside("timescaledb")
    session.run(
        """CREATE TABLE readings (at timestamptz NOT NULL, value int);
        SELECT create_hypertable('readings', by_range('at', interval '1 day'));
        CREATE FUNCTION double() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN new.value = 2 * new.value; RETURN new; END';
        CREATE TRIGGER double BEFORE INSERT ON readings FOR EACH ROW EXECUTE FUNCTION double()"""
    )

    # It sets up the plan below its insert only when that runs, so those nodes are core's to time, and have no rows.
    insert = "INSERT INTO readings SELECT timestamptz '2020-01-01' + id * interval '3 s', id FROM t"
    profile = profile_of(session, insert)
    assert profile.top.rows == 200000 and profile.one("Custom Scan").total_ms > 0.9 * profile.top.total_ms
    plan = session.explain(insert)
    assert_sound(plan)
    assert find(plan, "t")["Actual Rows"] == 200000 and total_ms(find(plan, "t")) > 0
    assert session.run("SELECT count(*), sum(value) FROM readings") == [(400000, 2 * 200000 * 200001)]
    assert session.value(f"BEGIN; WITH w AS ({insert} LIMIT 9000 RETURNING 1) SELECT count(*) FROM w") == 9000
    session.run("UPDATE readings SET at = at + '1 ms' WHERE value < 100; ROLLBACK")
    session.run("VACUUM FREEZE ANALYZE readings")

    sql = "SELECT count(*), sum(value) FROM readings WHERE at > now() - (now() - '2020-01-03')"
    plan, profile = assert_sampled_like_any_other(session, sql)
    assert any(node.get("Custom Plan Provider") == "ChunkAppend" for node in nodes(plan))
    append = profile.one("Custom Scan (ChunkAppend)")
    assert append.rows == sum(row.rows for row in profile.children(append)) > 0
    assert any(row.error_ms > 0 for row in profile.rows if append in profile.callers(row))

    sleepy = sql + " AND (value <> 200000 OR pg_sleep(0.05) IS NULL)"
    waits = [row for row in profile_of(session, sleepy).rows if row.waits and "Timeout:PgSleep" in row.waits]
    assert [("_chunk" in row.label, row.self_ms >= 90) for row in waits] == [(True, True)]


def test_postgis(beside):
    session = beside("postgis")
    session.run(
        """CREATE TABLE places AS SELECT id, ST_MakePoint(id % 500, id / 500) AS at FROM t;
        CREATE INDEX ON places USING gist (at); ANALYZE places; SET enable_seqscan = off"""
    )
    sql = """SELECT count(*), sum(ST_Distance(at, 'POINT(0 0)'))::int FROM places
        WHERE ST_DWithin(at, 'POINT(250 200)', 150)"""
    _, profile = assert_sampled_like_any_other(session, sql)
    assert any("places_at_idx" in row.label for row in profile.rows) and profile.one("Aggregate").error_ms > 0


def test_pgvector(beside):
    session = beside("vector")
    session.run(
        """CREATE TABLE items AS SELECT id, ARRAY[id % 97, id % 89, id % 83]::vector(3) AS v FROM t WHERE id <= 3000;
        CREATE INDEX ON items USING hnsw (v vector_l2_ops)"""
    )
    session.run("VACUUM FREEZE ANALYZE items")
    nearest = "SELECT b.id FROM items b ORDER BY b.v <-> a.v LIMIT 5"
    _, profile = assert_sampled_like_any_other(session, f"SELECT sum(n.id) FROM items a, LATERAL ({nearest}) n")
    scan = profile.one("Index Scan using items_v_idx")
    assert (scan.loops, scan.rows) == (3000, 15000) and scan.error_ms > 0 and scan.self_ms > 0.5 * profile.top.total_ms


def test_a_postgis_filter_has_a_row(beside):
    session = beside("postgis")
    session.run("CREATE TABLE places AS SELECT id, ST_MakePoint(id % 50, id / 50) AS at FROM t WHERE id <= 2000")
    sql = "SELECT count(*) FROM places WHERE ST_NPoints(ST_Buffer(at, id, 64)) > id"
    session.set_mode("off")
    expected = session.run(sql)
    session.set_mode("auto")
    assert session.run(sql) == expected
    profile = last_profile(session)
    scan = profile.one("Seq Scan on places")
    assert sorted((row.kind, row.label, row.loops) for row in profile.children(scan)) == [
        ("function", "st_buffer", 2000),
        ("function", "st_npoints", 2000),
    ]
    assert profile.one("st_buffer").self_ms > 0.6 * scan.total_ms, profile


def test_an_hnsw_index_has_a_row(beside):
    session = beside("vector")
    session.run("LOAD 'sleepy';" + sleepers.SCHEMA)
    sleepers.create_sleepy_class(session, "hnsw", "vector_l2_ops", 1)
    session.run(
        """CREATE TABLE items (id int PRIMARY KEY, v vector(3));
        CREATE INDEX items_slow ON items USING hnsw (v sleepy_hnsw);"""
    )
    session.run("INSERT INTO items VALUES (0, '[0,0,0]'); SET sleepy.support_us = 500")
    with reader_of(session.cluster) as reader:
        profile = profile_of(session, "INSERT INTO items SELECT g, ARRAY[g, -g, 1] FROM generate_series(1, 30) g")
        ms = sleepers.slept_ms(session)
        assert profile.one("items_slow").loops == 30
        sleepers.assert_has_sleeps(profile.one("items_slow"), ms, profile)
        sleepers.assert_history_has_sleeps(reader, ms, "Insert on items", "items_slow")

    profile = profile_of(session, "SELECT count(*) FROM items WHERE v <-> '[1,1,1]' < 9")
    assert profile.path(profile.one("l2_distance"))[-2:] == ["Seq Scan on items", "l2_distance"]
    assert profile.one("l2_distance").loops == 31


def test_pg_hint_plan(beside):
    session = beside("pg_hint_plan")
    sql = "/*+ NestLoop(a b) Leading((a b)) SeqScan(a) */ SELECT count(*) FROM t a JOIN t b ON b.id = 200001 - a.id"
    assert session.value(sql) == 200000
    assert_sampled(session)
    assert last_profile(session).one("Nested Loop").rows == 200000
    session.run(sql.split("*/")[1])
    assert not last_profile(session).all("Nested Loop")

    plan = session.value(sql.replace("SELECT", "EXPLAIN (ANALYZE, FORMAT JSON) SELECT"))[0]
    assert_sound(plan)
    assert find(plan, "b")["Actual Loops"] == 200000


def test_pg_wait_sampling(beside):
    session = beside("pg_wait_sampling")
    sql = "SELECT count(*) FROM t WHERE id <> 150000 OR pg_sleep(0.3) IS NULL"
    assert_slept(find(session.explain(sql), "t"), 300)
    assert_sampled(session)
    assert last_profile(session).one("Seq Scan on t").waits["Timeout:PgSleep"] >= 200
    assert ("PgSleep",) in session.run("SELECT event FROM pg_wait_sampling_profile WHERE pid = %s", session.pid)
    with session.cluster.connect() as watcher, waiting(session, sql.replace("0.3", "600"), watcher):
        assert Profile(watcher, session.pid).is_active("Seq Scan on t")


def assert_work_was_profiled(session, has_lines):
    profile = profile_of(session, "SELECT work()")
    assert [row.loops for row in profile.all("line")] == ([1, 3000, 1] if has_lines else [])
    assert profile.one("SELECT FROM t").loops == 3000 and profile.one("SELECT pg_sleep").total_ms >= 45


def test_plpgsql_check(beside):
    session = beside("plpgsql_check")
    session.run(f"{WORK}; SET plpgsql_check.profiler = on")
    assert_work_was_profiled(session, has_lines=True)
    assert session.status()["plpgsql_lines"].startswith("yes")
    counts = "SELECT exec_stmts FROM plpgsql_profiler_function_statements_tb('work') WHERE stmtname = 'PERFORM'"
    assert session.run(counts) == [(3000,), (1,)]
    session.run(WORK.replace("work", "broken").replace("id = i", "nowhere = i"))
    assert "nowhere" in session.value("SELECT plpgsql_check_function('broken')")


def test_plprofiler(beside, order):
    session = beside("plprofiler")
    session.run(f"{WORK}; SELECT pl_profiler_set_enabled_local(true)")
    assert_work_was_profiled(session, has_lines=order == "last")
    assert session.status()["plpgsql_lines"].startswith("yes" if order == "last" else "no: plprofiler has")
    counts = (
        "SELECT exec_count FROM pl_profiler_linestats_local() WHERE func_oid = 'work'::regproc AND line_number = %s"
    )
    assert [session.value(counts, line) for line in (3, 5)] == [3000, 1]
