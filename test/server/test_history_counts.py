"""Counts are exact under real traffic, and one that must be lost touches no other statement's."""

import re
from pathlib import Path

import pytest

from harness import PARALLEL
from histories import Clock, History, history_cluster, history_server, reader_of, statement, top
from plans import paused, wait_until, worker_pid
from profiles import Wire

FEW = "CREATE TABLE few AS SELECT generate_series(1, 10) AS id; ANALYZE few;"
cluster = history_cluster(
    "max_worker_processes = 12",
    schema=f"""{FEW}
    CREATE FUNCTION inner_count(int) RETURNS bigint PARALLEL SAFE STABLE LANGUAGE plpgsql AS
        'BEGIN RETURN (SELECT count(*) FROM few WHERE id <= $1); END'""",
)


def long_statement(number, kilobytes):
    columns = ", id AS a_column_with_quite_a_long_name_like_those_of_an_orm" * 17 * kilobytes
    return f"SELECT id AS n{number}{columns} FROM few"


def counts_by_number(reader, window=""):
    rows = [(re.match(r"SELECT (?:id|\$1) AS n(\d+)", row.query), row) for row in top(reader, window)]
    return {int(match[1]): row.calls for match, row in rows if match}


@pytest.mark.parametrize("statements, kilobytes, laps", [(40, 2, 50), (2000, 4, 3)])
@pytest.mark.parametrize("prepared", [False, True])
def test_long_statements_in_rotation(cluster, reader, connect, statements, kilobytes, laps, prepared):
    connect().run("SELECT 1 AS bystander")
    with Wire(cluster) as wire:
        for lap in range(laps):
            for number in range(statements):
                sql = long_statement(number, kilobytes) + " LIMIT 0"
                if prepared and lap == 0:
                    wire.parse(sql, f"s{number}")
                wire.bind(statement=f"s{number}").execute() if prepared else wire.run(sql)
                if prepared and number % 20 == 19:
                    wire.sync()
    assert counts_by_number(reader) == {number: laps for number in range(statements)}
    assert statement(reader, "SELECT $1 AS bystander").calls == 1


def test_3000_named_cursors(reader, connect):
    db = connect()
    db.run("BEGIN;" + "".join(f"DECLARE c{i} CURSOR FOR TABLE few; FETCH c{i};" for i in range(3000)) + "COMMIT")
    assert [statement(reader, start).calls for start in ("DECLARE", "BEGIN", "COMMIT")] == [3000, 1, 1]


def test_short_parallel_queries_whose_workers_call_plpgsql(reader, connect):
    db = connect()
    db.set(PARALLEL | {"debug_parallel_query" if db.version >= 16 else "force_parallel_mode": "on"})
    for _ in range(30):
        db.run("SELECT sum(inner_count(id)) FROM few")
        db.run("SELECT 1 AS between")
    connect().run("SELECT inner_count(1)")
    inner = {row.path[0]: row.calls for row in History(reader).rows if row.kind == "statement" and row.parent}
    assert inner == {"SELECT sum(inner_count(id)) FROM few": 300, "SELECT inner_count($1)": 1}
    assert any("Gather" in row.path and row.calls for row in History(reader).rows)


def test_a_stopped_worker_loses_no_count_of_a_thousand_statements(reader, connect):
    """Most of their texts find the queue full, and are sent only in a later lap."""
    db, lap = connect(), [long_statement(number, 1) + " LIMIT 0" for number in range(1000)]
    with paused(worker_pid(reader)):
        db.run(";".join(lap * 2))
    assert sorted(row.calls for row in top(reader) if row.query != "Connecting") == [2] * 1000
    assert any(row.query == "(a text that is not known)" for row in top(reader))
    for start in range(0, 1000, 20):
        db.run(";".join(lap[start : start + 20]))
        top(reader)
    assert counts_by_number(reader) == {number: 3 for number in range(1000)}


def test_a_count_that_must_be_lost_is_null_and_touches_no_other(reader, connect):
    db, other = connect(), connect()
    db.run("SELECT 1 AS n0")
    other.run("SELECT 1 AS bystander")
    assert counts_by_number(reader) == {0: 1}
    with paused(worker_pid(reader)):
        db.run(";".join(f"SELECT 1 AS n{number}" for number in range(3000)))
        other.run("SELECT 1 AS bystander")
    for start in range(0, 3000, 100):
        db.run(";".join(f"SELECT 1 AS n{number}" for number in range(start, start + 100)))
        top(reader)
    counts = counts_by_number(reader)
    assert counts.pop(0) in (None, 3) and len(counts) == 2999 and set(counts.values()) == {None, 2}

    # A statement takes one of the ring's 2,048 calls as it is parsed, and another as its plan starts.
    assert 900 < list(counts.values()).count(2) < 1100 and statement(reader, "SELECT $1 AS bystander").calls == 2


def test_a_statement_that_is_new_after_others_were_folded_has_its_count():
    settings = ["pg_tsc_instr.history_memory = 1MB"]
    with history_server("folded", *settings, schema=FEW) as server, reader_of(server) as reader:
        with server.connect() as db:
            for number in range(300):
                db.run(long_statement(number, 2))
            wait_until(lambda: reader.value("SELECT dealloc FROM pg_tsc_history_info()") > 0)
            db.run("SELECT pg_sleep(0.05) AS newcomer")
            assert statement(reader, "SELECT pg_sleep($1) AS newcomer").calls == 1
            for number in range(10):
                db.run(long_statement(number, 2))
            assert {counts_by_number(reader).get(number) for number in range(10)} <= {None, 2}


def test_counts_stay_exact_when_the_steps_of_their_times_are_folded():
    """A megabyte has no room for all the steps of these statements. The clock runs through four hours."""
    clock, lap = Clock("hourly"), ";".join(f"SELECT 1 AS n{number}" for number in range(300))
    settings = ["pg_tsc_instr.history_memory = 1MB"]
    with history_server("hourly", *settings, fake=clock.fake) as server, reader_of(server) as reader:
        with server.connect() as db:
            clock.jump(reader, int(3630 - reader.value("SELECT to_json(extract(epoch FROM now()))") % 3600))
            hour = f"'{reader.value('SELECT now()')}'::timestamptz"
            hour = f"date_trunc('hour', {hour}, 'UTC')"
            for _ in range(240):
                db.run(lap)
                counts_by_number(reader, "now()")
                clock.jump(reader, int(90 - reader.value("SELECT to_json(extract(epoch FROM now()))") % 60))

        def counts(window):
            return set(counts_by_number(reader, window).values())

        assert counts_by_number(reader) == {number: 240 for number in range(300)}
        assert counts(f"{hour} + '1h', {hour} + '2h'") == {60}
        assert counts("now() - interval '9 min 25 s'") == {9}
        assert None in counts(f"{hour}, {hour} + '27 min'") <= {None, 27}
        assert None in counts(f"{hour} + '27 min', {hour} + '2h'") <= {None, 93}


def shared_kilobytes(pid):
    return int(re.search(r"RssShmem:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def test_a_client_that_reconnects_touches_only_the_start_of_each_slot():
    with history_server("reconnect", "max_connections = 20", schema=FEW) as server, reader_of(server) as reader:
        sizes = []
        for _ in range(2):
            for _ in range(200):
                with server.connect() as db:
                    db.run(";".join(long_statement(number, 1) + " LIMIT 0" for number in range(4)))
                top(reader)
            sizes.append(shared_kilobytes(worker_pid(reader)))
        assert counts_by_number(reader) == {number: 400 for number in range(4)}
        assert sizes[1] - sizes[0] < 400


@pytest.mark.parametrize("kind", ["ALSO", "INSTEAD"])
def test_a_statement_that_rules_make_several_plans_of_counts_once(reader, connect, kind):
    db = connect()
    db.run("CREATE TEMP TABLE ruled (id int); CREATE TEMP TABLE log (id int)")
    db.run(f"CREATE RULE r AS ON INSERT TO ruled DO {kind} (DELETE FROM log; UPDATE log SET id = 1; NOTIFY channel)")
    for _ in range(5):
        db.run("INSERT INTO ruled VALUES (1)")
    assert statement(reader, "INSERT INTO ruled").calls == 5
