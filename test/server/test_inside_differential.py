"""Timing indexes and costly functions changes no result, no figure of EXPLAIN and none of pg_stat_statements.

Several servers run the same statements from their start, so the first use of each cache is compared too. Under
debug_discard_caches nearly all buffers are those of catalogs. Their number then differs even between runs of stock, and
is left out.
"""

import io
import itertools

import psycopg2
import pytest

import sleepers
from harness import Cluster
from histories import History, await_worker
from plans import counts
from profiles import Profile

SETTINGS = ["autovacuum = off", "jit = off", "max_parallel_workers_per_gather = 0", "pg_stat_statements.track = all"]
SERVER_NUMBERS = itertools.count()
SCHEMA = """
CREATE EXTENSION pg_stat_statements;
CREATE TABLE t (id int PRIMARY KEY, words text[], at point, n int, h int);
CREATE INDEX t_gin ON t USING gin (words);
CREATE INDEX t_gist ON t USING gist (at);
CREATE INDEX t_brin ON t USING brin (n);
CREATE INDEX t_hash ON t USING hash (h sleepy_hash);
CREATE TABLE parts (id int PRIMARY KEY) PARTITION BY RANGE (id);
CREATE TABLE part0 PARTITION OF parts FOR VALUES FROM (0) TO (10);
CREATE TABLE part1 PARTITION OF parts FOR VALUES FROM (10) TO (1000);
CREATE SCHEMA other;
CREATE TABLE other.owners (id int PRIMARY KEY, note text); INSERT INTO other.owners VALUES (1, 'x');
CREATE FUNCTION look() RETURNS void LANGUAGE plpgsql
AS $$ BEGIN PERFORM FROM other.owners WHERE id = 1 AND note = 'x'; END $$;
CREATE TABLE other.pets (owner int REFERENCES other.owners, tag int UNIQUE DEFERRABLE, kind text);
CREATE INDEX ON other.pets (kind);
CREATE FUNCTION adopt() RETURNS void LANGUAGE plpgsql AS $$ BEGIN INSERT INTO other.pets VALUES (1, 1); END $$;
CREATE FUNCTION swap() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO other.pets VALUES (1, 2); UPDATE other.pets SET tag = 3 - tag WHERE kind IS NULL;
END $$;
"""


def insert(first, last):
    return (
        f"INSERT INTO t SELECT g, ARRAY[g::text], point(g, g), g, sleepy(g, 0) FROM generate_series({first}, {last}) g"
    )


EXPLAIN = "EXPLAIN (ANALYZE, BUFFERS, WAL, VERBOSE, FORMAT JSON) "
COPY = "COPY t (id, h) FROM STDIN"
SCRIPT = [
    insert(1, 4) + " RETURNING id",
    EXPLAIN + insert(5, 8),
    insert(7, 10) + " ON CONFLICT (id) DO UPDATE SET h = -t.h RETURNING id, h",
    COPY,
    "INSERT INTO parts SELECT generate_series(8, 12) RETURNING tableoid::regclass",
    EXPLAIN + "UPDATE parts SET id = id + 100",
    "SET sleepy.support_fails = on",
    insert(11, 12),
    "SET sleepy.support_fails = off",
    "REINDEX INDEX CONCURRENTLY t_hash",
    EXPLAIN + insert(13, 16),
    "SELECT sum(sleepy(n, 0)), max(to_tsvector('simple', n::text)::text) FROM t WHERE sleepy(id, 0) > 2",
    EXPLAIN + "SELECT sleepy(n, 0) FROM t WHERE sleepy(id, 0) > 2",
    "SET enable_seqscan = off",
    EXPLAIN + "SELECT look()",
    EXPLAIN + "SELECT adopt()",
    EXPLAIN + "SELECT swap()",
    # These read the catalog rows that have our labels' names, and would need fewer buffers if we had cached those.
    EXPLAIN + "SELECT pg_get_indexdef('other.owners_pkey'::regclass), pg_get_indexdef('other.pets_kind_idx'::regclass)",
    EXPLAIN + "SELECT pg_describe_object(tableoid, oid, 0) FROM pg_constraint WHERE conname ~ '^pets'",
    "SELECT id FROM t WHERE h = 14 OR words @> '{3}' OR at <@ box '(9,9),(10,10)' OR n = 1 ORDER BY id",
]


def run(session, sql):
    """Returns the statement's rows, its plan without the times, or its error."""
    try:
        if sql == COPY:
            with session.connection.cursor() as cursor:
                return cursor.copy_expert(sql, io.StringIO("101\t1\n102\t2\n"))
        return counts(session.value(sql)) if sql.startswith("EXPLAIN") else session.run(sql)
    except psycopg2.errors.DataException as error:
        return str(error)


def run_script(libraries, discards_caches):
    """Returns what each statement gave, and then pg_stat_statements' figures."""
    settings = [f"shared_preload_libraries = '{libraries}'", "pg_tsc_instr.profile = all", *SETTINGS]
    with Cluster(f"inside_{next(SERVER_NUMBERS)}", settings) as cluster, cluster.connect() as admin:
        if discards_caches and admin.value("SHOW debug_assertions") == "off":
            pytest.skip("debug_discard_caches needs a server with assertions")
        admin.run(sleepers.SCHEMA)
        sleepers.create_sleepy_class(admin, "hash", "int4_ops", 1)
        admin.run(SCHEMA)
        admin.run("SELECT pg_stat_statements_reset()")
        with cluster.connect(options="-c session_preload_libraries=sleepy") as session:
            session.run(f"SET debug_discard_caches = {int(discards_caches)}")
            results = [run(session, sql.replace("BUFFERS", f"BUFFERS {not discards_caches}")) for sql in SCRIPT]
            figures = admin.run(
                """SELECT query, toplevel, calls, rows, wal_records, wal_bytes,
                    CASE WHEN NOT %s THEN shared_blks_hit + shared_blks_read END
                FROM pg_stat_statements WHERE query ~ '^(INSERT|UPDATE|COPY|SELECT (sum|sleepy|id))' ORDER BY 1, 2""",
                discards_caches,
            )
            if "pg_tsc_instr" in libraries:
                assert_rows_are_there(admin, session)
    return results, figures


def assert_rows_are_there(admin, session):
    """Without the rows, the comparison would prove nothing."""
    admin.run("CREATE EXTENSION pg_tsc_instr")
    await_worker(admin)
    session.run("SET sleepy.support_us = 100000")
    session.run(insert(21, 23))
    session.run("SET debug_discard_caches = 0")
    labels = {row.label for row in Profile(session).rows}
    assert labels >= {"t_pkey", "t_gin", "t_gist", "t_brin", "t_hash", "sleepy"}
    assert History(admin).all("Insert on t", "t_hash")


@pytest.mark.parametrize("discards_caches", [False, True])
def test_nothing_differs_from_stock(discards_caches):
    """Now and then a statement reads a few more buffers, also in stock. So only a difference that repeats counts."""
    for _ in range(5):
        stock = run_script("pg_stat_statements", discards_caches)
        last = run_script("pg_stat_statements, pg_tsc_instr", discards_caches)
        first = run_script("pg_tsc_instr, pg_stat_statements", discards_caches)
        if stock == last == first:
            break
    stock_results, stock_figures = stock
    assert "cannot support" in str(stock_results) and len(stock_figures) >= 5
    for results, figures in (last, first):
        for sql, result, expected in zip(SCRIPT, results, stock_results):
            assert result == expected, sql
        assert figures == stock_figures
