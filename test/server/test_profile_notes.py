"""Notes say why a row took its time, and neither they nor the percentages mislead."""

import re
import time

import psycopg2
import pytest

from harness import PARALLEL, nodes
from plans import wait_until
from profiles import LogTail, Profile, Psycopg3, activity, last_profile, note, notes, profile_of, profile_of_blocked
from profiles import profile_of_failure, report, running, waiting, watchable_cluster

cluster = watchable_cluster(
    schema="""
    CREATE TABLE wide AS SELECT g AS id, md5(g::text) AS a FROM generate_series(1, 100000) g;
    ALTER TABLE wide ADD PRIMARY KEY (id);
    CREATE TABLE parts (id int) PARTITION BY LIST (id);
    DO $$ BEGIN FOR i IN 1..20 LOOP
        EXECUTE format('CREATE TABLE part%s PARTITION OF parts FOR VALUES IN (%1$s)', i);
    END LOOP; END $$;
    CREATE FUNCTION nap(seconds float8) RETURNS bool LANGUAGE plpgsql PARALLEL SAFE COST 1
    AS 'BEGIN PERFORM pg_sleep(seconds); RETURN true; END';
    ANALYZE wide;
    """
)


@pytest.fixture
def db(connect):
    return connect()


def spills(session, pid=None):
    """Returns the kilobytes of each row that has spilled any."""
    found = {label: re.search(r"spilled (\d+) (\w+)", text) for label, text in notes(session, pid)}
    units = {"bytes": 1 / 1024, "kB": 1, "MB": 1024}
    return {label.split(" on ")[0]: int(m[1]) * units[m[2]] for label, m in found.items() if m}


def test_filter_columns(db):
    db.run(
        """CREATE TEMP TABLE coupons (gone int, id int, code text, "Is active" bool, c int, d int, e int);
        ALTER TABLE coupons DROP gone; CREATE INDEX ON coupons (id, code)"""
    )

    def columns(sql, scan="Seq Scan"):
        db.run(f"EXPLAIN ANALYZE {sql}")
        return [fact for fact in note(db, scan).split("; ") if re.match("filter|SubPlan", fact)]

    assert columns("TABLE coupons") == columns("SELECT FROM coupons t WHERE t::text = 'secret'") == []
    assert columns("""SELECT FROM coupons WHERE code ~ 'secret' OR "Is active" OR code = 'x'""") == [
        'filter on code, "Is active"'
    ]
    assert columns("""SELECT FROM coupons WHERE e + d + c + id = length(code) OR "Is active" """) == [
        "filter on e, d, c, id, code, ..."
    ]
    assert columns("SELECT (SELECT d FROM coupons WHERE c = o.id) FROM dims o", "Seq Scan on coupons")[1:] == [
        "filter on c"
    ]
    db.run("SET enable_seqscan = off; SET enable_bitmapscan = off")
    assert columns("SELECT FROM coupons WHERE id = 1 AND code ~ 'x'", "Index Only Scan") == ["filter on code"]


def test_filter_columns_of_partitions(db):
    db.run('CREATE TEMP TABLE "a; b" (id int, code text) PARTITION BY LIST (id)')
    for i in range(8):
        db.run(
            f'CREATE TEMP TABLE p{i} (code text, id int); ALTER TABLE "a; b" ATTACH PARTITION p{i} FOR VALUES IN ({i})'
        )
    db.run("""INSERT INTO "a; b" SELECT generate_series(0, 7), 'x'""")
    db.run("""EXPLAIN ANALYZE SELECT FROM "a; b" WHERE pg_sleep(0.01 * length(code)) IS NULL""")
    assert note(db, "Seq Scan on p2").startswith("filter on code")
    assert '8 partitions of "a; b"' in [row.node.strip() for row in report(db)]


def test_removed_rows(db):
    db.run("SELECT count(*) FROM wide WHERE id % 1000 = 0")
    assert "removed 99900" in note(db, "Seq Scan")
    db.run("SELECT count(*) FROM wide WHERE id % 1000 <> 0")
    assert "removed" not in note(db, "Seq Scan")
    db.run("SELECT count(*) FROM dims a JOIN dims b ON a.id + b.id < 1")
    assert "removed 39999" in note(db, "Nested Loop")


def test_removed_rows_of_a_failed_and_a_running_statement(db, connect):
    profile_of_failure(db, "SELECT FROM wide WHERE 1 / (id - 50001) = 5", psycopg2.errors.DivisionByZero)
    assert "removed 50000" in note(db, "Seq Scan")
    watcher = connect()
    with waiting(db, "SELECT pg_sleep(600) FROM (SELECT FROM wide WHERE id + 0 = 90001 OFFSET 0) s", watcher):
        assert "removed 90000" in dict(notes(watcher, db.pid))["Seq Scan on wide"]


SPILLING = {
    "sort": "SELECT a FROM wide ORDER BY a OFFSET 99999",
    "sort in memory above a join": "SELECT x.id FROM wide x JOIN wide y USING (a) WHERE x.id + y.id < 99 ORDER BY 1",
    "sort above a join": "SELECT x.id, a FROM wide x JOIN wide y USING (a) ORDER BY x.id + 0 OFFSET 99999",
    "hash aggregate": "SELECT count(*) FROM (SELECT DISTINCT a FROM wide) s",
    "materialize": "SELECT FROM generate_series(1, 2) g WHERE g::text <> ALL (SELECT a FROM wide)",
    "window": "SELECT max(n), max(a) FROM (SELECT count(*) OVER () n, a FROM wide) s",
    "function": "SELECT count(*) FROM generate_series(1, 200000) g",
    "function below a hash": "SELECT count(*) FROM wide JOIN generate_series(1, 60000) g ON id + 0 = g",
    "function beside a hash": "SELECT count(*) FROM generate_series(1, 400000) g JOIN wide ON id + 0 = g",
    "sort below a hash": "SELECT count(*) FROM wide JOIN (SELECT a FROM wide ORDER BY a LIMIT 50000) s USING (a)",
    "cte": "WITH c AS MATERIALIZED (TABLE wide) SELECT count(*) FROM c UNION ALL SELECT count(*) FROM c",
}


@pytest.mark.parametrize("mode", ["auto", "system"])
@pytest.mark.parametrize("is_parallel", [False, True])
@pytest.mark.parametrize("name", SPILLING)
def test_spills_are_those_that_buffers_shows(db, name, is_parallel, mode):
    db.set({"work_mem": "256kB", "enable_mergejoin": "off", "enable_nestloop": "off", "pg_tsc_instr.mode": mode})
    db.set((PARALLEL if is_parallel else {}) | {"enable_sort": name != "hash aggregate"})
    expected = {}
    for node in nodes(db.explain(SPILLING[name], "BUFFERS")):
        below = [child for child in node.get("Plans", []) if child["Parent Relationship"] != "InitPlan"]
        own = node["Temp Written Blocks"] - sum(child["Temp Written Blocks"] for child in below)
        if own > 0:
            kind = node["Node Type"].split()[0].replace("Aggregate", "Hash")
            expected[kind] = expected.get(kind, 0) + 8 * own

    found = {}
    for label, text in notes(db):
        if size := re.search(r"spilled (\d+) (\w+)", text):
            kind = re.sub("Parallel |Partial |Finalize |Aggregate", "", label).split()[0]
            found[kind] = found.get(kind, 0) + int(size[1]) * {"bytes": 1 / 1024, "kB": 1, "MB": 1024}[size[2]]
    assert expected and found == pytest.approx(expected, rel=0.06, abs=64)


def test_the_spills_of_a_rescanned_gather_count_once(db):
    db.set(PARALLEL | {"work_mem": "256kB", "enable_material": "off", "enable_hashagg": "off"})
    inner = "SELECT a, count(*) FROM wide GROUP BY a"
    plan = db.explain(f"SELECT max(s.a) FROM ({inner}) s RIGHT JOIN (VALUES (1), (2), (3)) v ON true", "BUFFERS")
    assert [node["Actual Loops"] for node in nodes(plan) if node["Node Type"] == "Gather Merge"] == [3]
    assert spills(db) == {"Sort": pytest.approx(8 * plan["Plan"]["Temp Written Blocks"], rel=0.06)}


def test_spill_of_a_running_statement_and_of_an_index_build(db, connect, cluster):
    db.set({"work_mem": "256kB", "maintenance_work_mem": "1MB", "pg_tsc_instr.log_min_duration": 0})
    watcher = connect()
    with waiting(db, "SELECT pg_sleep(600) FROM (SELECT FROM wide ORDER BY a) s", watcher):
        assert list(spills(watcher, db.pid)) == ["Sort"]
    log = LogTail(cluster)
    db.run("BEGIN; CREATE INDEX ON wide (a); ROLLBACK")
    assert re.search(r"CREATE INDEX.*spilled \d+ [kM]B", log.text())


@pytest.mark.parametrize("available, words", [(0, "0 of 2 workers"), (1, "1 of 2 workers"), (8, None)])
@pytest.mark.parametrize("sql", ["SELECT count(*) FROM wide", "SELECT a FROM wide ORDER BY a OFFSET 99999"])
def test_fewer_workers_than_planned(db, sql, available, words):
    wait_until(lambda: not db.run("SELECT FROM pg_stat_activity WHERE backend_type = 'parallel worker'"))
    db.set(PARALLEL | {"max_parallel_workers": available})
    db.run(sql)
    assert re.findall(r"\d of \d workers", " ".join(text for _, text in notes(db))) == [words] * bool(words)


def test_pruned_partitions_and_generic_plan(db):
    db.run("PREPARE p (int, int) AS SELECT FROM parts WHERE id IN ($1, $2)")
    for setting, words in (("custom", []), ("generic", ["generic plan", "pruned 18"])):
        db.set({"plan_cache_mode": f"force_{setting}_plan"})
        for sql in ("EXECUTE p (1, 2)", "EXPLAIN ANALYZE EXECUTE p (1, 2)"):
            db.run(sql)
            assert re.findall(r"generic plan|pruned \d+", " ".join(text for _, text in notes(db))) == words


@pytest.mark.parametrize("sql", ["SELECT a FROM wide WHERE id = %s", "UPDATE dims SET a = a WHERE id = %s"])
def test_generic_plan_over_the_extended_protocol(cluster, sql):
    with Psycopg3(cluster) as client:
        seen = []
        for _ in range(7):
            client.run(sql, 1)
            seen.append("generic plan" in note(client))
        assert seen == [False] * 5 + [True] * 2


def test_statement_without_parameters_has_no_generic_plan(db):
    db.run("PREPARE p AS TABLE dims; EXECUTE p; EXECUTE p")
    assert "generic" not in note(db)


def test_blocker_is_named_during_the_wait_and_after_it(db, connect):
    holder, watcher = connect(), connect()
    lock = "UPDATE dims SET a = a WHERE id = 1"
    profile_of_blocked(db, lock, holder, lock, 500)
    assert f"blocked by {holder.pid}" in note(db, "Update")

    holder.run(f"BEGIN; {lock}")
    with waiting(db, lock, watcher, "transactionid"):
        wait_until(lambda: activity(watcher, db.pid).wait == f"Lock:transactionid; blocked by {holder.pid}")
        assert note(watcher, "Update", db.pid).count("blocked by") == 1


@pytest.mark.parametrize("serial", ["FROM wide, pg_sleep(0.4)", "InitPlan"])
def test_percent_is_of_elapsed_time(db, serial):
    """A serial step of 400 ms, and then 200 ms in each of three processes."""
    db.set(PARALLEL)
    scan = "SELECT count(*) FROM wide WHERE (id % 2000 <> 0 OR nap(0.012))"
    sleep = "(SELECT length(pg_sleep(0.4)::text))"
    db.run(f"{scan} AND id > {sleep}" if serial == "InitPlan" else f"SELECT {sleep}, ({scan})")
    rows = report(db)
    sleeper = max((row for row in rows if row.node.strip() == "Result"), key=lambda row: row.percent)
    assert sleeper.percent == pytest.approx(100 * sleeper.self_ms / rows[0].total_ms, abs=0.1) and sleeper.self_ms > 399
    assert sum(row.percent for row in rows) == pytest.approx(100, abs=0.1 * len(rows))
    assert sum(row.self_ms for row in rows) > rows[0].total_ms + 100


def test_gather_leaves_its_wait_to_the_workers_nodes(db):
    db.set(PARALLEL | {"parallel_leader_participation": "off"})
    db.run("SELECT count(*) FROM wide WHERE id % 2000 <> 0 OR nap(0.02)")
    percents = {row.node.strip(): row.percent for row in report(db)}
    assert percents["Parallel Seq Scan on wide"] > 3 * percents["Gather"]


def test_parallel_hash_has_its_own_waits(db, connect):
    """A worker sleeps while it builds its share, so the leader waits at the barrier."""
    db.set(PARALLEL | {"enable_mergejoin": "off", "enable_nestloop": "off", "work_mem": "64MB"})
    doze = f"nap(CASE WHEN pid() = {db.pid} THEN 0.02 ELSE 600 + 0 * y.id END)"
    db.run("CREATE OR REPLACE FUNCTION pid() RETURNS int LANGUAGE internal PARALLEL SAFE AS 'pg_backend_pid'")
    sql = f"SELECT count(*) FROM wide x JOIN wide y USING (a) WHERE y.id % 1000 = 0 AND {doze}"
    assert "Parallel Hash " in str(db.run(f"EXPLAIN {sql}")).split("Parallel Hash Join")[1]
    watcher = connect()
    with waiting(db, sql, watcher, "HashBuildHashInner"):
        time.sleep(0.3)
        assert activity(watcher, db.pid).active_node == "Parallel Hash"
    profile = last_profile(db)
    (hash_row,) = [row for row in profile.rows if row.label == "Parallel Hash"]
    assert profile.active()[-1] == "Parallel Hash" and hash_row.waits["IPC:HashBuildHashInner"] > 200


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM wide ORDER BY id LIMIT 10",
        "SELECT EXISTS (SELECT FROM wide)",
        "SELECT count(*) FROM (SELECT id FROM dims ORDER BY id OFFSET 0) d JOIN wide USING (id)",
        "DO $$ DECLARE r record; BEGIN SELECT * INTO r FROM wide; END $$",
    ],
)
def test_node_that_was_stopped_early_is_not_called_misplanned(db, sql):
    db.set({"enable_hashjoin": "off", "enable_nestloop": "off"})
    scan = next(row for row in profile_of(db, sql).rows if row.label.endswith("on wide"))
    assert scan.planned_rows > 100 * scan.rows and "planned" not in str(notes(db))


def test_node_below_a_sort_below_a_limit_is(db):
    db.run("SELECT * FROM wide WHERE id + 0 < 5 ORDER BY a LIMIT 1")
    assert [label for label, text in notes(db) if "planned" in text] == ["Seq Scan on wide"]


def test_worker_names_blockers_of_a_pile_up(connect):
    holder, watcher = connect(), connect()
    holder.run("BEGIN; LOCK dims")
    one, two = connect(), connect()
    with running(one, "TABLE dims"), running(two, "TABLE dims"):
        for session in (one, two):
            wait_until(lambda: f"blocked by {holder.pid}" in str(activity(watcher, session.pid)))
        assert Profile(watcher, one.pid).is_active("Parsing")
