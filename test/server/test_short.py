"""Labels that are shortened for people lose what says least, and keep their names whole."""

import random

import psycopg2
import pytest

from histories import history_cluster, statement
from profiles import ALL, report, select

INDEX = "shop_invoice_line_customer_reference_number_5f1c2a9b_like_idx"

cluster = history_cluster(
    schema=f"""
    CREATE TABLE invoice_lines AS SELECT generate_series(1, 5000) AS id;
    CREATE INDEX {INDEX} ON invoice_lines (id); ANALYZE invoice_lines;
    CREATE TABLE parents (id int PRIMARY KEY); INSERT INTO parents VALUES (1);
    CREATE TABLE children (id int CONSTRAINT children_parent_id_5f1c2a9b_fk_parents_id REFERENCES parents)"""
)

BOOKS = 'SELECT "books"."id", "books"."title" FROM "books" WHERE "books"."author_id" = $1 ORDER BY "books"."id"'


@pytest.mark.parametrize(
    "text, width, expected",
    [
        (BOOKS, 200, BOOKS),
        (BOOKS, 90, "SELECT books.id, books.title FROM books WHERE books.author_id = $1 ORDER BY books.id"),
        (BOOKS, 70, "SELECT ... FROM books WHERE books.author_id = $1 ORDER BY books.id"),
        (BOOKS, 60, "SELECT ... FROM books WHERE author_id = $1 ORDER BY id"),
        (BOOKS, 35, "SELECT ... FROM books WHERE auth..."),
        (BOOKS, 10, "SELECT ... FROM books..."),
        ('SELECT count(*) FROM "Shop"."a b" WHERE x = $1 AND y = $2', 36, 'SELECT count(*) FROM "Shop"."a b"...'),
        (
            'INSERT INTO "t" ("a", "b") VALUES ($1, $2), ($3, $4) RETURNING a',
            50,
            "INSERT INTO t (...) VALUES ... RETURNING a",
        ),
        ('UPDATE "t" SET "a" = ("t"."a" - $1), "b" = $2 WHERE "t"."id" = $3', 31, "UPDATE t SET ... WHERE id = $3"),
        ("UPDATE t SET a = $1, b = $2 WHERE id = $3", 17, "UPDATE t SET ..."),
        ("SELECT 'a\nb\nc\nd\ne\nf\ng'", 18, "SELECT 'a b c d..."),
        ("SELECT checkout($1, $2, $3), audit($4, $5)", 30, "SELECT checkout($1, $2, $3)..."),
        ("CREATE UNIQUE INDEX CONCURRENTLY long_name ON app.t (a)", 30, "CREATE UNIQUE I... ON app.t..."),
        (
            "SELECT a, -- from nowhere\n b FROM t /* why */ WHERE a = 'from x'",
            40,
            "SELECT a, b FROM t WHERE a = 'from x'",
        ),
        ("SELECT a, b FROM t WHERE a = 'never closed, and long", 40, "SELECT ... FROM t WHERE a = 'never cl..."),
    ],
)
def test_a_statement_loses_what_says_least(reader, text, width, expected):
    assert reader.value("SELECT pg_tsc_short(%s, %s)", text, width) == expected


def test_any_text_gives_one_line_that_fits_but_for_its_table(reader):
    rng = random.Random(0)
    pieces = 'SELECT INSERT INTO FROM WHERE SET VALUES ON ( ) , . ... \' " /* */ -- $$ é 漢 t "t" \n ;'.split(" ")
    texts = ["".join(rng.choice(pieces) + rng.choice(["", " "]) for _ in range(rng.randrange(80))) for _ in range(3000)]
    for text, short in reader.run("SELECT t, pg_tsc_short(t, 60) FROM unnest(%s) t", texts):
        assert "\n" not in short and (len(short) <= 65 or '"' in short), (text, short)


def test_a_text_that_ends_within_a_character(reader, connect):
    reader.run("CREATE DATABASE bytes ENCODING SQL_ASCII LOCALE 'C' TEMPLATE template0")
    db = connect(dbname="bytes", client_encoding="UTF8")
    db.run("CREATE EXTENSION pg_tsc_instr")
    assert db.value("SELECT pg_tsc_short(repeat('a ', 50) || chr(233), 12)") == "a a a a a..."


@pytest.mark.parametrize("width", [9, 10001])
def test_a_bad_width_gets_the_remedy(reader, width):
    with pytest.raises(psycopg2.errors.InvalidParameterValue, match="from 10 to 10000"):
        reader.run("SELECT pg_tsc_short('x', %s)", width)


def test_names_stay_whole_in_a_profile_and_in_chiefly(reader, connect):
    db = connect(options=ALL)
    db.run("INSERT INTO children SELECT 1 FROM generate_series(1, 500)")
    nodes = ["".join(row.node.split()) for row in report(db)]
    assert "Triggerchildren_parent_id_5f1c2a9b_fk_parents_id" in nodes
    db.run("SELECT FROM invoice_lines AS alias WHERE id = 7 AND nap(0.2, id) IS NULL")
    assert any(INDEX in "".join(row.node.split()) for row in report(db))
    chiefly = statement(reader, "SELECT FROM invoice_lines").chiefly
    assert chiefly.startswith(f"Index Only Scan {INDEX} on invoice_lines: Timeout:PgSleep")


def test_plans_are_named_by_what_differs_in_them(reader, connect):
    db = connect()
    sql = "SELECT max(nap(0.1, id)::int) FROM parents WHERE id = 1 AND nap(0.05, id) IS NOT NULL"

    def plans():
        rows = select(reader, f"pg_tsc_history({statement(reader, 'SELECT max').queryid})")
        return sorted(" ".join(row.node.split()) for row in rows if row.node.split()[0] == "Plan")

    db.run(f"SET enable_seqscan = off; {sql}")
    assert plans() == ["Plan"]
    db.run(f"RESET enable_seqscan; SET enable_indexscan = off; SET enable_bitmapscan = off; {sql}")
    assert plans() == ["Plan with Index Only Scan parents_pkey", "Plan with Seq Scan on parents"]
