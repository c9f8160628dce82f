"""The table and the log are short, and still add up. The log is not flooded."""

import json
import re

import pytest

from harness import nodes
from plans import wait_until
from profiles import LogTail, last_profile, report, select, waiting, watchable_cluster

LONG = "a_rather_long_name_for_an_index_that_would_fill_the_whole_column"

cluster = watchable_cluster(
    schema=f"""
    CREATE TABLE parts (id int) PARTITION BY RANGE (id);
    CREATE TABLE low PARTITION OF parts FOR VALUES FROM (0) TO (100) PARTITION BY LIST (id);
    DO $$ BEGIN FOR i IN 0..299 LOOP
        IF i < 100 THEN EXECUTE format('CREATE TABLE part%s PARTITION OF low FOR VALUES IN (%1$s)', i);
        ELSE EXECUTE format('CREATE TABLE part%s PARTITION OF parts FOR VALUES FROM (%1$s) TO (%s)', i, i + 1);
        END IF;
    END LOOP; END $$;
    INSERT INTO parts SELECT generate_series(0, 299);
    CREATE INDEX {LONG[:63]} ON dims (id);
    ANALYZE parts;
    """
)

# Three partitions are dear, and the others are so only together.
SLEEPY = "pg_sleep(CASE WHEN id IN (7, 150, 299) THEN 0.1 + id / 3000.0 ELSE 0.001 END)"


@pytest.fixture
def db(connect):
    return connect(options="-c pg_tsc_instr.log_min_duration=0")


@pytest.fixture
def log(cluster):
    return LogTail(cluster)


def assert_adds_up(rows):
    assert sum(row.self_ms for row in rows) == pytest.approx(rows[0].total_ms, abs=0.001 * len(rows))


def test_cheap_rows_are_folded_into_one(db, log):
    db.run(f"DO $$ BEGIN {'PERFORM;' * 10} PERFORM pg_sleep(1); END $$")
    rows, whole = report(db), last_profile(db).rows
    assert_adds_up(rows)
    folded = [int(row.node.split()[0]) for row in rows if "cheaper row" in row.node]
    assert "cheaper rows" in rows[-1].node and len(rows) < len(whole) / 2
    assert len(rows) - len(folded) + sum(folded) == len(whole)
    assert all(row.total_ms >= 0.005 * rows[0].total_ms for row in rows[:-1])
    assert len(log.entries("pg_sleep")[0].strip().splitlines()) == len(rows) + 2


def test_cheap_rows_that_are_dear_together_stay_under_their_parent(db):
    db.run(f"DO $$ BEGIN {'PERFORM pg_sleep(0.001);' * 400} END $$")
    rows = report(db)
    assert_adds_up(rows)
    most = max(rows, key=lambda row: row.percent)
    assert re.fullmatch(r"    \d+ cheaper rows", most.node) and "Timeout:PgSleep" in most.note and len(rows) < 150


def test_where_it_stopped_is_never_folded(db):
    with pytest.raises(Exception, match="division by zero"):
        db.run("DO $$ BEGIN PERFORM pg_sleep(0.5); PERFORM 1 / a FROM dims; END $$")
    assert [row.node.strip() for row in report(db) if "stopped" in (row.note or "")] == ["Seq Scan on dims"]


@pytest.mark.parametrize("order", ["", "ORDER BY id"])
def test_partitions_are_one_row_with_the_costliest_beneath(db, log, order):
    db.run(f"SELECT id FROM parts WHERE {SLEEPY} IS NOT NULL {order}")
    rows = report(db)
    assert_adds_up(rows)
    (total,) = [row for row in rows if row.node.strip() == "300 partitions of parts"]
    assert (total.loops, total.rows) == (300, 300) and total.self_ms >= 297 and "Timeout:PgSleep" in total.note
    assert sorted(re.findall(r"on (part\d+)", str([row.node for row in rows]))) == ["part150", "part299", "part7"]
    assert len(last_profile(db).all("Seq Scan on part")) == 300 and "300 partitions of parts" in log.text()


def test_running_partition_is_shown(db, connect):
    watcher = connect()
    with waiting(db, "SELECT FROM parts WHERE id <> 20 OR pg_sleep(600) IS NULL", watcher):
        assert [row.node.split()[-2] for row in report(watcher, db.pid) if "waiting" in (row.note or "")] == ["part20"]


def test_label_is_cut_so_that_its_table_survives(db):
    db.set({"enable_seqscan": "off", "enable_bitmapscan": "off"})
    db.run(f"SELECT a AS {LONG[:60]}, pg_sleep(0.02) AS {LONG[:50]} FROM dims WHERE id = 1 AND a < {'1' * 90}")
    top, *rows = [row.node.strip() for row in report(db)]
    assert top.startswith("SELECT ... FROM dims WHERE id = 1") and top.endswith("...")
    assert f"IndexScan{LONG[:63]}ondims" in ["".join(label.split()) for label in rows]


def test_activity_has_no_row_for_its_caller(db):
    assert db.pid not in [row.pid for row in select(db, "pg_tsc_activity()")]


def test_log_in_json(db, log):
    db.run("SET pg_tsc_instr.log_format = json")
    db.run('SELECT pg_sleep(0.05) FROM dims "a\n""b" LIMIT 1')
    (entry,) = log.entries("pg_sleep")
    (profile,) = json.loads(entry.split("profile:")[1])
    scan = max(nodes(profile), key=lambda node: node["Self Time"])
    assert (scan["Node Type"], scan["Relation Name"], profile["Outcome"]) == ("Seq Scan", "dims", "finished")


def test_only_superusers_choose_the_format(connect):
    with pytest.raises(Exception, match="permission denied"):
        connect(user="alice").run("SET pg_tsc_instr.log_format = json")


def test_storm_of_entries_is_limited_and_counted(db, log):
    db.run("SELECT 'storm';" * 2000)
    db.connection.close()

    def left_out():
        return sum(map(int, re.findall(r"left (\d+) profiles out of the log", log.text())))

    wait_until(lambda: len(log.entries("storm")) + left_out() == 2000)
    assert 100 <= len(log.entries("storm")) < 1000
