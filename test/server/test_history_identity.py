"""What a developer wrote once is one row, and what they wrote twice is two."""

import re

import psycopg2
import pytest

from histories import History, history_cluster, statement, top
from plans import wait_for_event, wait_until
from profiles import Wire, running, select

cluster = history_cluster(
    schema="""
    CREATE ROLE alice LOGIN; CREATE ROLE bob LOGIN;
    CREATE TABLE small (id int PRIMARY KEY); INSERT INTO small SELECT generate_series(1, 10);
    CREATE TABLE big (id int PRIMARY KEY); INSERT INTO big SELECT generate_series(1, 100000);
    CREATE TABLE child (a int REFERENCES small, b int REFERENCES big);
    CREATE TABLE pairs (id int, name text);
    CREATE TABLE users (name text, password text);
    GRANT ALL ON ALL TABLES IN SCHEMA public TO public;
    ANALYZE"""
)


def report(reader):
    return reader.value("SELECT pg_tsc_report()")


def first_lines(reader, id):
    """Returns the statements whose trees pg_tsc_history shows for an id."""
    return sorted(row.node for row in select(reader, f"pg_tsc_history({id})") if not row.node.startswith(" "))


def test_one_alias_for_two_tables(reader, connect):
    db = connect()
    for table in ["small"] * 20 + ["big"] * 30:
        db.run(f"SELECT count(*) FROM {table} t")
    small, big = (statement(reader, f"SELECT count(*) FROM {table} t") for table in ("small", "big"))
    assert (small.calls, small.plans, big.calls, big.plans) == (20, 1, 30, 1)
    assert "A plan got slower" not in report(reader)
    assert (small.queryid == big.queryid) == (db.version >= 18)
    assert first_lines(reader, big.queryid) == [big.query] + [small.query] * (db.version >= 18)


def test_the_checks_of_two_foreign_keys(reader, connect):
    connect().run("INSERT INTO child VALUES (1, 1), (2, NULL), (3, NULL)")
    checks = {re.search("small|big", row.label)[0]: row.calls for row in History(reader).all("SELECT 1 FROM ONLY")}
    assert checks == ({"small": 3, "big": 1} if reader.version < 19 else {})  # 19 goes straight to the index


def test_a_statementid_selects_its_statement_alone(reader, connect):
    db = connect(options="-c compute_query_id=off")
    db.run("SELECT pg_sleep(0.1) FROM small t LIMIT 1")
    db.run("SELECT pg_sleep(0) FROM big t LIMIT 1")
    id = re.search(r"statementid (-?\d+)", report(reader))[1]
    assert first_lines(reader, id) == ["SELECT pg_sleep($1) FROM small t LIMIT $2"]


@pytest.mark.parametrize("hold", ["WITH HOLD", "WITHOUT HOLD"])
def test_one_query_through_300_cursors(reader, connect, hold):
    db = connect()
    db.run("SELECT pg_sleep(0.15) AS bystander")
    for i in range(300):
        name = f'"_django_curs_1403{i}_sync_{i}"'
        begin = "" if hold == "WITH HOLD" else "BEGIN; "
        db.run(f"{begin}DECLARE {name} NO SCROLL CURSOR {hold} FOR SELECT nap(0.001, id) FROM small WHERE id < 3")
        db.run(f"FETCH FORWARD 1 FROM {name}")
        db.run(f"FETCH FORWARD 2000 FROM {name}")
        db.run(f"CLOSE {name}{begin and '; COMMIT'}")
    rows = top(reader)
    assert rows[0].query.startswith("DECLARE") and (rows[0].calls, rows[0].plans) == (300, 1)
    assert rows[0].seconds > 0.5 and statement(reader, "CLOSE").calls == 300
    assert {row.query.split()[0] for row in rows} - {"BEGIN", "COMMIT"} == {"DECLARE", "CLOSE", "SELECT", "Connecting"}
    assert len(rows) == 4 + 2 * (hold != "WITH HOLD")


def test_a_fetch_belongs_to_a_cursor_that_a_function_or_a_bind_opened(cluster, reader):
    with Wire(cluster) as wire:
        wire.run("BEGIN")
        wire.run("DO $$ DECLARE c refcursor := 'c'; BEGIN OPEN c FOR SELECT nap(0.02, id) AS opened FROM small; END $$")
        wire.parse("SELECT nap(0.03, id) AS bound FROM small").bind(portal="p").sync()
        wire.run("FETCH ALL c; MOVE ALL p")
    assert statement(reader, "SELECT nap($1, id) AS opened").seconds == pytest.approx(0.25, abs=0.08)
    assert statement(reader, "SELECT nap($1, id) AS bound").calls == 1
    assert not any(row.query.startswith(("FETCH", "MOVE")) for row in top(reader))


@pytest.mark.parametrize(
    "start, write",
    [
        ("SELECT * FROM small", lambda n: f"SELECT * FROM small WHERE id IN ({', '.join(map(str, range(n)))})"),
        ("INSERT INTO pairs", lambda n: "INSERT INTO pairs VALUES " + ", ".join(f"({i}, 'x')" for i in range(n))),
    ],
    ids=["IN", "VALUES"],
)
def test_lists_of_200_lengths_are_one_row_that_each_query_id_finds(reader, connect, start, write):
    db = connect()
    reader.run("SELECT pg_stat_statements_reset()")
    for length in range(1, 201):
        db.run(write(length))
    ids = [id for (id,) in reader.run("SELECT queryid FROM pg_stat_statements WHERE starts_with(query, %s)", start)]
    assert statement(reader, start).calls == 200 and len(ids) > 1
    for id in ids:
        assert [row.calls for row in select(reader, f"pg_tsc_history({id})") if row.node.startswith(start)] == [200]
    db.run(write(1))
    assert statement(reader, start).queryid == db.value(f"EXPLAIN (VERBOSE, FORMAT JSON) {write(1)}")[0].get(
        "Query Identifier"
    )


def test_names_of_savepoints_and_prepared_statements_do_not_count(reader, connect):
    db = connect()
    db.run("BEGIN")
    for i in range(50):
        db.run(f"SAVEPOINT s{i}; PREPARE p{i}(int) AS SELECT $1; EXECUTE p{i}({i}); EXECUTE p{i}(0)")
        db.run(f"DEALLOCATE p{i}; ROLLBACK TO s{i}; RELEASE s{i}")
    counts = sorted((row.query.split()[0], row.calls) for row in top(reader) if row.calls > 1)
    assert counts == [(word, 50) for word in ("DEALLOCATE", "PREPARE")] + [("PREPARE", 100)] + [
        (word, 50) for word in ("RELEASE", "ROLLBACK", "SAVEPOINT")
    ]


def test_two_queries_with_the_same_long_list_of_columns(reader, connect):
    db, columns = connect(), ", ".join(f"id AS a_rather_long_column_name_{i}" for i in range(1000))
    db.run(f"SELECT {columns} FROM small WHERE id = 1")
    db.run(f"SELECT {columns} FROM big WHERE id < 2")
    ends = sorted(row.query.split(" FROM ")[-1] for row in top(reader) if row.query.startswith("SELECT id AS"))
    assert ends == ["big WHERE id < $1", "small WHERE id = $1"]


def test_a_renamed_function_has_its_new_name(reader, connect):
    db = connect()
    db.run("CREATE FUNCTION old_name() RETURNS bool LANGUAGE plpgsql AS 'BEGIN RETURN nap(0.1, 0); END'")
    db.run("CREATE VIEW calling AS SELECT old_name()")
    for name in ("old_name", "new_name"):
        db.run("TABLE calling")
        lines = select(reader, f"pg_tsc_history({statement(reader, 'TABLE calling').queryid})")
        assert [line.node.strip() for line in lines if "_name" in line.node] == [name]
        db.run("ALTER FUNCTION old_name RENAME TO new_name" if name == "old_name" else "DROP FUNCTION new_name CASCADE")
    assert 0.15 < statement(reader, "TABLE calling").seconds < 0.4


def test_two_roles_and_two_databases_share_a_row(cluster, reader):
    for calls, options in enumerate([{"user": "alice"}, {"user": "bob"}, {"user": "bob", "dbname": "template1"}], 1):
        with cluster.connect(**options) as db:
            for _ in range(calls):
                db.run("BEGIN; SELECT pg_sleep(0.05); COMMIT")
    assert (statement(reader, "COMMIT").calls, statement(reader, "Connecting").calls) == (6, 3)
    row = statement(reader, "SELECT pg_sleep")
    assert (row.calls, row.plans) == (6, 1) and 0.25 < row.seconds < 0.5
    assert sorted(row.calls for row in History(reader).all("COMMIT")) == [1, 2, 3]
    reader.run("SET ROLE bob")
    assert statement(reader, "COMMIT").calls == 5


@pytest.mark.parametrize(
    "sql", ["EXPLAIN ANALYZE EXECUTE p('{}')", "CREATE TEMP TABLE t AS EXECUTE p('{}')", "COMMENT ON TABLE big IS '{}'"]
)
def test_no_stored_id_hashes_a_constant_of_a_utility_statement(reader, connect, sql):
    db, seen = connect(), set()
    db.run("PREPARE p(text) AS SELECT $1 AS value")
    for i in range(200):
        db.run(sql.format(f"secret{i}") + "; DISCARD TEMP")
        if i % 50 == 0:
            seen.add(statement(reader, sql[:14]).queryid)
    assert statement(reader, sql[:14]).calls == 200 and seen == {None}


@pytest.mark.parametrize(
    "sql",
    [
        "INSERT INTO users VALUES ('D'Arcy', 'swordfish')",
        f'DO $$ password = "swordfish" {"x" * 986} $$ LANGUAGE other',
        'SELECT 1; INSERT INTO users VALUES ("a"b", "swordfish")',
    ],
    ids=["inverted quotes", "a block cut before its language", "inverted double quotes"],
)
def test_the_failed_statement_of_a_blocker_keeps_no_secret(cluster, reader, connect, sql):
    holder, waiter = connect(), connect()
    holder.run("SELECT pg_advisory_lock(1)")
    with pytest.raises(psycopg2.Error):
        holder.run(sql)
    with running(waiter, "SELECT pg_advisory_lock(1)"):
        wait_for_event(reader, waiter, "advisory")
        wait_until(lambda: History(reader).all("Blocked by idle: " + sql[:2]))
    assert "swordfish" not in repr(History(reader).rows) + report(reader)


def test_a_quoted_statement_that_waits_for_its_table_is_shown_meanwhile(reader, connect):
    holder, waiter = connect(), connect()
    holder.run('BEGIN; LOCK "users"')
    with running(waiter, """SELECT "name" FROM "users" WHERE "password" = 'swordfish'"""):
        wait_until(lambda: History(reader).all('SELECT "name" FROM "users" WHERE "password" = $1', "Parsing"))
        wait_until(lambda: History(reader).all('Blocked by idle in transaction: BEGIN; LOCK "users"'))
