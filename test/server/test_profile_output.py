"""What the three functions return: columns, notes, stacks, and how exact the figures are."""

import re
import subprocess

import pytest

from harness import nodes
from profiles import note, notes, profile_of, report, stacks

SLEEPY = "SELECT count(*) FROM dims d WHERE CASE WHEN id = 100 THEN pg_sleep(0.1) IS NOT NULL ELSE true END"


@pytest.mark.parametrize(
    "function, columns",
    [
        ("pg_tsc_profile", "node percent self_ms total_ms loops rows note"),
        (
            "pg_tsc_profile_nodes",
            "id parent kind label relation self_ms total_ms error_ms loops rows planned_rows waits active",
        ),
        ("pg_tsc_activity", "pid elapsed_ms active_node wait costliest_node percent query"),
    ],
)
def test_columns(db, function, columns):
    outputs = "unnest(proargnames, proargmodes) a (name, mode) WHERE proname = %s AND mode <> 'i'"
    assert [name for name, in db.run(f"SELECT name FROM pg_proc, {outputs}", function)] == columns.split()


def test_rows_for_programs(db):
    profile = profile_of(db, "EXPLAIN ANALYZE SELECT a FROM dims d ORDER BY b")
    top, sort, scan = profile.top, profile.one("Sort"), profile.one("Seq Scan")
    assert (top.label, top.loops, top.rows, top.relation) == ("SELECT a FROM dims d ORDER BY b", 1, 200, None)
    assert (scan.kind, scan.label, scan.parent, sort.parent) == ("node", "Seq Scan on dims d", sort.id, top.id)
    assert (int(scan.relation), sort.relation) == (db.value("SELECT 'dims'::regclass::oid"), None)
    assert (scan.loops, scan.rows, scan.planned_rows) == (1, 200, 200)
    assert (profile.one("Planning").kind, profile.one("Planning").parent) == ("planning", top.id)
    assert {row.kind for row in profile.rows} <= {"statement", "planning", "node", "other"}


def test_rows_and_planned_rows_are_sums_over_loops(db):
    sql = "EXPLAIN ANALYZE SELECT (SELECT sum(a + g) FROM dims) FROM generate_series(1, 7) g"
    scan = profile_of(db, sql).one("Seq Scan on dims")
    assert (scan.loops, scan.rows, scan.planned_rows) == (7, 1400, 1400)


def test_report_is_the_same_tree(db):
    profile = profile_of(db, f"EXPLAIN ANALYZE {SLEEPY}")
    shown = {row.node.strip(): row for row in report(db)}
    for node in (profile.one("Aggregate"), profile.one("Seq Scan")):
        row = shown[node.label]
        assert row.node == "  " * len(profile.callers(node)) + node.label
        assert (row.loops, row.rows) == (node.loops, node.rows)
        assert (row.self_ms, row.total_ms) == pytest.approx((node.self_ms, node.total_ms), abs=0.06)
        assert row.percent == pytest.approx(100 * node.self_ms / profile.top.total_ms, abs=0.06)
    assert sum(row.percent for row in shown.values()) == pytest.approx(100, abs=0.1 * len(shown))


def test_report_fits_the_screen_and_nodes_cut_nothing(db, cluster):
    alias = "long_" * 12
    sql = f"{SLEEPY} AND a < (SELECT count(*) FROM facts {alias} WHERE a % 1 = 0) /* {'x' * 5000} */ AND true"
    profile = profile_of(db, f"EXPLAIN ANALYZE {sql}")
    assert profile.top.label == sql and any(row.label.endswith(alias) for row in profile.rows)

    script = f"LOAD 'pg_tsc_instr'; EXPLAIN ANALYZE {sql} \\g /dev/null\nSELECT * FROM pg_tsc_profile()"
    screen = subprocess.check_output(["psql", "-Xq", "-h", cluster.data], input=script, text=True)
    assert "Timeout:PgSleep" in screen and max(len(line) for line in screen.splitlines()) <= 120


def test_top_note_says_when_it_began_and_how_much_was_cpu(db):
    db.run("SET timezone = 'Asia/Kathmandu'")
    clock = "SELECT to_char(clock_timestamp(), 'HH24:MI')"
    before = db.value(clock)
    db.run("EXPLAIN ANALYZE SELECT pg_sleep(1.05)")
    top = note(db)
    assert before in top or db.value(clock) in top
    assert int(re.search(r"CPU (\d+)%", top)[1]) < 50


def test_note_points_at_a_row_count_far_from_the_plan(db):
    db.run("EXPLAIN ANALYZE SELECT FROM facts WHERE id + 0 = id UNION ALL SELECT FROM dims")
    assert "planned 100" in note(db, "Seq Scan on facts")
    assert "planned" not in note(db, "Seq Scan on dims")


def test_stacks(db):
    profile = profile_of(db, f"EXPLAIN ANALYZE {SLEEPY}")
    lines = stacks(db)
    assert sum(us for _, us in lines) == pytest.approx(1000 * profile.top.total_ms, abs=len(profile.rows) + 2)
    assert len({frames[0] for frames, _ in lines}) == 1 and lines[0][0][0].startswith("SELECT count(*) FROM dims d")
    asleep = [us for frames, us in lines if frames[1:] == ["Aggregate", "Seq Scan on dims d", "Timeout:PgSleep"]]
    assert asleep == [pytest.approx(1000 * profile.one("Seq Scan").waits["Timeout:PgSleep"], abs=2)]


@pytest.mark.parametrize("mode", ["auto", "tsc", "tsc_ordered", "system", "sampled"])
def test_waits_are_known_only_in_modes_that_sample(db, mode):
    db.set_mode(mode)
    profile = profile_of(db, f"EXPLAIN ANALYZE {SLEEPY}")
    scan = profile.one("Seq Scan")
    assert scan.self_ms >= 90
    if mode in ("auto", "sampled"):
        assert scan.waits["Timeout:PgSleep"] >= 50 and profile.one("Aggregate").waits == {}
    else:
        assert [row.waits for row in profile.rows] == [None] * len(profile.rows)


def test_wait_in_a_hash_build_stands_under_the_hash_node(db):
    db.run(
        """CREATE FUNCTION pg_temp.slow_key(id int) RETURNS int LANGUAGE plpgsql IMMUTABLE COST 1 AS $$
        DECLARE done text := CASE id WHEN 5 THEN pg_sleep(0.1) END; BEGIN RETURN id; END $$;
        SET enable_mergejoin = off; SET enable_nestloop = off"""
    )
    profile = profile_of(db, "EXPLAIN ANALYZE SELECT FROM facts f JOIN dims d ON f.id + 500 = pg_temp.slow_key(d.id)")
    (build,) = [row for row in profile.rows if row.label == "Hash"]
    (key,) = [row for row in profile.children(build) if row.label == "slow_key"]
    assert key.self_ms >= 90 and key.waits["Timeout:PgSleep"] >= 50


def test_error_is_zero_for_exact_times_only(db):
    db.set_mode("system")
    assert {row.error_ms for row in profile_of(db, "EXPLAIN ANALYZE SELECT count(*) FROM facts").rows} == {0}
    db.set_mode("sampled")
    profile = profile_of(db, "EXPLAIN ANALYZE SELECT count(*) FROM big")
    assert 0 < profile.one("Seq Scan on big").error_ms < profile.top.total_ms
    assert profile.one("Planning").error_ms == 0


def test_subplans_are_named_as_explain_names_them(db):
    sql = "WITH c AS MATERIALIZED (TABLE dims) SELECT (SELECT max(a) + c.a FROM facts), (SELECT 1) FROM c LIMIT 1"
    names = [node["Subplan Name"] for node in nodes(db.explain(sql)) if "Subplan Name" in node]
    said = " ".join(text for _, text in notes(db))
    assert len(names) >= 3 and [name for name in names if name not in said] == []
