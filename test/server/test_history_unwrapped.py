"""Hash and the bitmap nodes pass no wrapper. The history gives them their time however the statement is run."""

import psycopg2
import pytest

from harness import AUTO_EXPLAIN, PARALLEL
from histories import History, history_cluster

cluster = history_cluster(
    "enable_mergejoin = off",
    schema="""
    CREATE TABLE few AS SELECT generate_series(1, 10) AS id;
    CREATE TABLE many AS SELECT generate_series(1, 20000) AS id;
    CREATE FUNCTION doze(seconds float8) RETURNS bool IMMUTABLE PARALLEL SAFE LANGUAGE internal AS 'pg_sleep';
    CREATE FUNCTION slow_key(id int) RETURNS int IMMUTABLE PARALLEL SAFE LANGUAGE plpgsql
        AS 'BEGIN RETURN CASE WHEN doze(0.02 + 0 * id) IS NOT NULL THEN id END; END';
    CREATE TABLE spots (a int, b int);
    INSERT INTO spots SELECT id % 100, id % 101 FROM many;
    CREATE INDEX ON spots (a);
    CREATE INDEX ON spots (b);
    ANALYZE""",
)

SETTINGS = {
    "followed": {},
    "profiled": {"pg_tsc_instr.profile": "all"},
    "timed": AUTO_EXPLAIN,
    "counted": {**AUTO_EXPLAIN, "auto_explain.log_timing": "off"},
}
HASHING = {"enable_nestloop": "off", "cpu_operator_cost": 0}  # so that the small table is the one that is hashed
BITMAPS = {"enable_seqscan": "off", "enable_indexscan": "off", "enable_hashjoin": "off", "enable_memoize": "off"}


def slow(value, seconds):
    """Returns an expression that equals the value, and sleeps in the node that evaluates it."""
    return f"({value} + (doze({seconds} + 0 * {value}) IS NULL)::int)"


# No row finds a partner. For one that did, the join would evaluate the key again.
JOIN = f"SELECT count(*) FROM many m JOIN few f ON m.id = -{slow('f.id', 0.02)}"

# Each case sleeps for 200 ms. An index scan evaluates its key within its own call, if the planner could not.
KEY = slow("(SELECT 7)", 0.2)
CASES = {
    "a hash": (HASHING, JOIN, ["Hash Join", "Hash"]),
    "the join around a hash": (
        HASHING,
        f"SELECT count(*) FROM many m JOIN few f ON m.id = f.id AND m.id + f.id < {slow('m.id', 0.02)} + f.id + 1",
        ["Aggregate", "Hash Join"],
    ),
    "a hash that is built again": (
        HASHING,
        f"SELECT (SELECT count(*) FROM many m JOIN few f ON m.id = -{slow('f.id', 0.02)} WHERE f.id = o.id) FROM few o",
        ["Hash Join", "Hash"],
    ),
    "a function in a hash's key": (
        HASHING,
        "SELECT count(*) FROM many m JOIN few f ON m.id = -slow_key(f.id)",
        ["Hash Join", "Hash", "slow_key", "line 1"],
    ),
    "an index scan": (BITMAPS, f"SELECT * FROM spots WHERE a = {KEY}", ["Bitmap Heap Scan", "Bitmap Index Scan"]),
    "the second of two index scans": (
        BITMAPS,
        f"SELECT * FROM spots WHERE a = 1 OR b = {KEY}",
        ["BitmapOr", "Bitmap Index Scan on spots_b_idx"],
    ),
}


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("case", CASES)
def test_the_node_that_slept_has_the_time(reader, connect, case, settings):
    planner, sql, path = CASES[case]
    db = connect("auto_explain")
    db.set(planner | SETTINGS[settings])
    db.run(sql)
    History(reader).assert_slept(200, *path)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("output", ["count(*)", "m.id"], ids=["under an aggregate", "directly under the Gather"])
def test_a_parallel_hash_has_its_time(reader, connect, output, settings):
    """Core removes the wrapper of the leader's join as the Gather starts. Without workers, it does all the work."""
    db = connect("auto_explain")
    sql = f"SELECT {output} FROM many m JOIN few f ON m.id = -{slow('f.id', 0.02)}"
    db.set(PARALLEL | HASHING | SETTINGS[settings])
    assert "Parallel Hash" in [line.strip(" ->").split("  ")[0] for (line,) in db.run(f"EXPLAIN {sql}")]
    for workers in (0, 2):
        db.set({"max_parallel_workers": workers})
        assert db.run(sql) == ([(0,)] if output == "count(*)" else [])
    History(reader).assert_slept(400, "Parallel Hash Join", "Parallel Hash")


def test_a_plan_can_be_printed_after_its_parallel_hash_was_followed(connect):
    db = connect("auto_explain")
    db.set(PARALLEL | HASHING | {"auto_explain.log_min_duration": 0, "auto_explain.log_level": "notice"})
    assert len(db.run("SELECT m.id FROM many m JOIN few f USING (id)")) == 10
    assert "Parallel Hash" in db.notices[-1] and "Buckets" not in db.notices[-1]


@pytest.mark.parametrize("settings", ["followed", "counted"])
def test_errors_in_a_hash_leave_nothing_behind(reader, connect, settings):
    db = connect("auto_explain")
    db.set(HASHING | SETTINGS[settings])
    for _ in range(40):
        with pytest.raises(psycopg2.errors.DivisionByZero):
            db.run("SELECT count(*) FROM many m JOIN few f ON m.id = 1 / (f.id - 5)")
    db.run(JOIN)
    History(reader).assert_slept(200, "Hash Join", "Hash")
