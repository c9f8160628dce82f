"""Every mode gives the counts that core gives, and sound times, on every kind of plan."""

import json
import os
import random
import re
import subprocess
from pathlib import Path

import psycopg2
import pytest

from harness import PARALLEL, nodes
from plans import MODES, assert_same_as_core, assert_sound, counts, is_parallel
from random_queries import random_query, random_settings

NO_HASH = {"enable_hashjoin": "off", "enable_hashagg": "off"}
LOOPS = NO_HASH | {"enable_mergejoin": "off"}
JIT = {"jit": "on", "jit_above_cost": 0, "jit_inline_above_cost": -1, "jit_optimize_above_cost": -1}
JOIN = "SELECT count(*) FROM facts f JOIN dims d ON d.id = f.a"
FRESH_TARGET = "TRUNCATE target; INSERT INTO target SELECT id, a FROM facts WHERE id <= 2000"

CASES = {
    "project set": ("SELECT generate_series(1, 5000)", {}),
    "hash join": (JOIN, {}),
    "hash join on disk": ("SELECT count(*) FROM facts x JOIN facts y USING (note)", {"work_mem": "64kB"}),
    "merge join": (JOIN, NO_HASH | {"enable_nestloop": "off"}),
    "memoize": ("SELECT max(d.note) FROM facts f JOIN dims d ON d.id = f.a", LOOPS),
    "materialize": ("SELECT count(*) FROM dims x, dims y WHERE x.a < y.b", {}),
    "index rescans": ("SELECT sum((SELECT b FROM facts g WHERE g.id = f.id + 1)) FROM facts f WHERE id < 3000", {}),
    "index rescans itself": ("SELECT * FROM facts WHERE id = (SELECT 1)", {}),
    "bitmap or": ("SELECT * FROM facts WHERE a = 1 OR b = 2", {}),
    "bitmap and": ("SELECT * FROM facts WHERE a = 1 AND b = 2", {"cpu_tuple_cost": 10}),
    "subplan in a bitmap condition": (
        "SELECT (SELECT count(*) FROM facts WHERE a = (SELECT max(b) FROM dims WHERE id < d.id)) FROM dims d LIMIT 20",
        {"enable_indexscan": "off"},
    ),
    "discarded subplan": ("SELECT * FROM facts f WHERE EXISTS (SELECT FROM dims WHERE id = f.a + 150) OR b = 1", {}),
    "merge append": ("SELECT id FROM parts ORDER BY id LIMIT 5000", {}),
    "pruned append": ("SELECT * FROM parts WHERE id = (SELECT 5) OR id = (SELECT 6)", {}),
    "recursion": ("WITH RECURSIVE r(n) AS (SELECT 1 UNION SELECT n + 1 FROM r WHERE n < 3000) TABLE r", {}),
    "cte read twice": ("WITH c AS MATERIALIZED (TABLE facts) SELECT count(*) FROM c x JOIN c y USING (id)", {}),
    "sample": ("SELECT * FROM facts TABLESAMPLE BERNOULLI (50) REPEATABLE (1)", {}),
    "tids": ("SELECT id FROM facts WHERE ctid = '(0,1)' UNION ALL SELECT id FROM facts WHERE ctid < '(30,0)'", {}),
    "subquery": ("SELECT * FROM (SELECT * FROM facts LIMIT 9000) s WHERE a = 1", {}),
    "function and values": ("SELECT * FROM generate_series(1, 3000), (VALUES (1), (2)) v", {}),
    "sort on disk": ("SELECT * FROM facts ORDER BY note", {"work_mem": "64kB"}),
    "incremental sort": ("SELECT * FROM facts ORDER BY id, note LIMIT 5000", {"enable_sort": "off"}),
    "sorted input": ("SELECT * FROM (SELECT * FROM facts ORDER BY a OFFSET 0) s ORDER BY a, note LIMIT 300", {}),
    "group and unique": ("SELECT DISTINCT a % 3 FROM (SELECT a, b FROM facts GROUP BY a, b) s", NO_HASH),
    "window": ("SELECT rank() OVER (PARTITION BY a ORDER BY b) FROM facts", {}),
    "set operation": ("SELECT a FROM facts EXCEPT SELECT a FROM dims", {}),
    "never executed": ("SELECT * FROM facts LIMIT 0", {}),
    "foreign": ("SELECT * FROM remote0", {}),
    "foreign, async": ("SELECT * FROM remote0 UNION ALL SELECT * FROM remote1", {}),
    "custom": ("SELECT FROM facts", {"custom_scan.enabled": "on"}),
    "parallel hash join": ("SELECT count(*) FROM facts x JOIN facts y USING (note)", PARALLEL),
    "gather merge": ("SELECT * FROM facts ORDER BY note", PARALLEL),
    "limit over gather": ("SELECT * FROM facts WHERE note > '1' LIMIT 10", PARALLEL),
    "lock rows": ("SELECT * FROM target FOR UPDATE", {}),
    "update with triggers": ("UPDATE target SET a = a + 1 WHERE a > 10 RETURNING *", {}),
    "on conflict": (
        "INSERT INTO target SELECT id + 1000, a FROM facts WHERE id < 2500"
        " ON CONFLICT (id) DO UPDATE SET a = 0 WHERE target.a > 50",
        {},
    ),
    "unread writable cte": ("WITH d AS (DELETE FROM target RETURNING *) SELECT 1", {}),
    "merge": (
        "MERGE INTO target t USING dims d ON t.id = d.id WHEN MATCHED AND d.a = 1 THEN DELETE"
        " WHEN MATCHED AND d.a < 5 THEN UPDATE SET a = 0 WHEN NOT MATCHED THEN INSERT VALUES (d.id)",
        {},
    ),
    "xml table": ("SELECT * FROM xmltable('/r/n' PASSING '<r><n>1</n><n>2</n></r>' COLUMNS n int PATH '.')", {}),
    "transition table": ("INSERT INTO watched SELECT id FROM facts", {}),
}


def prepare(session, name, options="BUFFERS, WAL"):
    """Returns a function that explains the case, or None if this server cannot run it."""
    sql, settings = CASES[name]
    session.set(settings)

    def explain():
        if "target" in sql:
            session.run(FRESH_TARGET)
        if name != "transition table":
            return session.explain(sql, options)
        session.run(sql)
        return json.loads(session.value("SHOW test.plan"))[0]

    if name == "xml table":
        try:
            explain()
        except psycopg2.errors.FeatureNotSupported:
            return None
    return None if name == "merge" and session.version < 15 else explain


@pytest.mark.parametrize("jit", ["jit off", "jit on"])
@pytest.mark.parametrize("name", CASES)
def test_plan(db, name, jit):
    db.set(JIT if jit == "jit on" else {})
    if jit == "jit on" and not db.value("SELECT pg_jit_available()"):
        pytest.skip("the server has no JIT")
    explain = prepare(db, name) or pytest.skip("the server cannot run this plan")
    if "count(*)" in CASES[name][0]:
        assert ("JIT" in explain()) == (jit == "jit on")
    assert_same_as_core(db, explain)


@pytest.mark.parametrize("timing", ["on", "off"])
@pytest.mark.parametrize("buffers", ["on", "off"])
@pytest.mark.parametrize("wal", ["on", "off"])
def test_each_wrapper(db, timing, buffers, wal):
    assert_same_as_core(db, prepare(db, "on conflict", f"TIMING {timing}, BUFFERS {buffers}, WAL {wal}"))


# Each reads all of its input, so only the sharing of the rows is left to chance.
PARALLEL_CASES = {
    "hash join": "SELECT count(*) FROM facts x JOIN facts y USING (note) WHERE x.a < 70",
    "gather merge": "SELECT * FROM facts WHERE b > 3 ORDER BY note",
    "append": "SELECT count(*) FROM parts WHERE a < 70",
    "subplan": "SELECT count(*) FROM facts WHERE b > (SELECT min(id) FROM dims)",
}


@pytest.mark.parametrize("name", PARALLEL_CASES)
def test_every_node_in_a_lone_worker(db, name):
    db.set(PARALLEL | {"max_parallel_workers": 1, "parallel_leader_participation": "off", "enable_mergejoin": "off"})
    assert is_parallel(db.explain(PARALLEL_CASES[name]))
    assert_same_as_core(db, lambda: db.explain(PARALLEL_CASES[name], "VERBOSE"), ["auto", "sampled"], counts)


@pytest.mark.parametrize("name", PARALLEL_CASES)
def test_rows_of_every_node_add_up_over_processes(db, name):
    def rows(mode):
        db.set_mode(mode)
        plan = db.explain(PARALLEL_CASES[name])
        assert is_parallel(plan)
        assert_sound(plan)
        return [node["Actual Rows"] * node["Actual Loops"] for node in nodes(plan)]

    db.set(PARALLEL | {"enable_mergejoin": "off"})
    expected = rows("off")
    for mode in MODES:
        # EXPLAIN rounds the mean of three processes.
        assert rows(mode) == pytest.approx(expected, abs=3)


def test_local_buffers_and_io_times(timed):
    timed.run("SET track_io_timing = on; SET temp_buffers = 100; CREATE TEMP TABLE local AS TABLE facts")
    scan = timed.explain("SELECT * FROM local", "BUFFERS")["Plan"]
    assert scan["Local Read Blocks"] > 0
    assert sum(value for key, value in scan.items() if "I/O Read Time" in key) > 0 or timed.version == 16


def test_cases_cover_every_node_type(db):
    include = subprocess.check_output([os.environ["PG_CONFIG"], "--includedir-server"], text=True).strip()
    header = re.sub(r"/\*.*?\*/", "", Path(include, "nodes/plannodes.h").read_text(), flags=re.S)
    declared = re.findall(r"typedef struct (\w+)\s*{\s*(?:Plan|Scan|Join|Sort)\s+\w+;", header)
    shown_as = {"Agg": "Aggregate", "NestLoop": "NestedLoop", "Material": "Materialize"}
    shown_as |= {"TableFuncScan": "TableFunctionScan"}
    wanted = {shown_as.get(name, name).lower() for name in declared} - {"scan", "join"}
    assert len(wanted) > 40

    seen = set() if prepare(db, "xml table") else {"tablefunctionscan"}
    for name in CASES:
        db.run("RESET ALL")
        if explain := prepare(db, name):
            seen |= {node["Node Type"].replace(" ", "").lower() for node in nodes(explain()) if node["Actual Loops"]}
    assert wanted - seen == set()


FIRST_SEED = int(os.environ.get("FIRST_SEED", 0))


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + int(os.environ.get("SEEDS", 60))))
def test_random_query(db, seed):
    rng = random.Random(seed)
    sql = random_query(rng)
    db.set(random_settings(rng))
    assert_same_as_core(db, lambda: db.explain(sql, "BUFFERS"))
