"""The data and the queries. Each query takes about 40 ms, but for the lookups."""

from dataclasses import dataclass
from typing import Sequence


@dataclass(frozen=True)
class Data:
    """The contents of one cluster."""

    name: str
    statements: Sequence[str]


_NUMBERS = """
CREATE TABLE big AS SELECT g AS key FROM generate_series(1, 1000000) g;
CREATE TABLE few AS SELECT key FROM big LIMIT 50000;
CREATE TABLE half AS SELECT key FROM big LIMIT 20000;
CREATE TABLE dim AS SELECT g AS id, g % 10 AS grp FROM generate_series(0, 999) g;
CREATE UNIQUE INDEX ON dim (id);
"""

_SHOP = """
SELECT setseed(0);
CREATE TABLE customers AS SELECT g AS id, 'region ' || g % 25 AS region FROM generate_series(1, 5000) g;
CREATE TABLE orders AS
    SELECT g AS id, 1 + floor(random() * 5000)::int AS customer, date '2020-01-01' + (random() * 1000)::int AS day
    FROM generate_series(1, 40000) g;
CREATE TABLE items AS
    SELECT 1 + g / 4 AS order_id, (random() * 2000)::int AS product, 1 + (random() * 9)::int AS quantity,
           round((random() * 100)::numeric, 2) AS price
    FROM generate_series(0, 159999) g;
ALTER TABLE customers ADD PRIMARY KEY (id);
ALTER TABLE orders ADD PRIMARY KEY (id);
CREATE INDEX ON items (order_id);
"""

PARTITION_COUNTS = (500, 5000)
ROWS_PER_PARTITION = 40


def _partitioned(count: int) -> str:
    return (
        f"CREATE TABLE parts{count} (key int) PARTITION BY LIST (key);"
        + "".join(f"CREATE TABLE parts{count}_{i} PARTITION OF parts{count} FOR VALUES IN ({i});" for i in range(count))
        + f"INSERT INTO parts{count} SELECT g / {ROWS_PER_PARTITION}"
        f" FROM generate_series(0, {count * ROWS_PER_PARTITION - 1}) g"
    )


TABLES = Data("tables", [_NUMBERS, _SHOP, "CREATE EXTENSION btree_gist"])
PARTITIONS = Data("partitions", [_partitioned(count) for count in PARTITION_COUNTS])
LOTSAROWS = Data(
    "lotsarows", ["CREATE UNLOGGED TABLE lotsarows (key int); COPY lotsarows FROM PROGRAM 'seq 50000000' (FREEZE)"]
)


def repeated(query: str, times: int) -> str:
    """A longer statement with the same plan. The query refers to g, so that all of it runs again for each g."""
    return f"SELECT sum(x) FROM generate_series(1, {times}) g, LATERAL ({query}) q(x)"


def _tight_plans(zero: str) -> dict[str, str]:
    return {
        "count": f"SELECT count(*) + {zero} FROM big",
        "nested loop": f"SELECT count(*) + {zero} FROM (SELECT key FROM big LIMIT 500) a, dim b WHERE a.key <> b.id",
        "hash join": f"SELECT count(*) FROM (SELECT * FROM big LIMIT 200000 OFFSET {zero}) l"
        " JOIN dim d ON d.id = l.key % 1000 GROUP BY grp",
    }


TIGHT = _tight_plans("0")
TIGHT_TO_REPEAT = _tight_plans("0 * g")


def _stack_of_limits(depth: int, rows: int) -> str:
    query = "SELECT key FROM big"
    for _ in range(depth):
        query = f"SELECT * FROM ({query} LIMIT {rows}) s"
    return f"SELECT count(*) FROM ({query}) s"


def _loop_of(inner: str, outer_rows: int) -> str:
    return f"SELECT count(*) FROM (SELECT key FROM big LIMIT {outer_rows}) a, {inner}"


# Plans whose nodes do as little as possible for a row, or are started anew for each.
LEAN = {
    "deep: 20 Limit nodes": _stack_of_limits(20, 200000),
    "deep: 8 joins": "SELECT count(*) FROM (SELECT key % 1000 AS id FROM big LIMIT 80000) b "
    + " ".join(f"JOIN dim d{i} USING (id)" for i in range(8)),
    "rescans: index lookups": "SELECT sum((SELECT grp FROM dim WHERE id = key % 1000))"
    " FROM (SELECT key FROM big LIMIT 50000) b",
    "rescans: tiny subplan": "SELECT sum((SELECT max(x) FROM (VALUES (key), (1), (2)) v(x)))"
    " FROM (SELECT key FROM big LIMIT 80000) b",
    "a cross join over Materialize": _loop_of("(SELECT FROM dim OFFSET 0) b", 900),
    "a cross join over a function": _loop_of("generate_series(1, 1000) b", 900),
    "a function that returns a set": "SELECT count(*) FROM (SELECT generate_series(1, 1000000)) s",
    "a recursive CTE": "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r WHERE n < 250000)"
    " SELECT count(*) FROM r",
    "a quick function of an extension": "SELECT count(*) FROM (SELECT key FROM big LIMIT 500000) b"
    " WHERE int4_dist(key, 7) > 3",
}

ANALYTIC = {
    "analytic: pricing summary": "SELECT quantity, sum(price), avg(price * quantity), count(*)"
    " FROM items GROUP BY 1 ORDER BY 1",
    "analytic: revenue by region": "SELECT region, sum(price * quantity) FROM items i"
    " JOIN orders o ON o.id = i.order_id JOIN customers c ON c.id = o.customer"
    " WHERE day >= '2021-01-01' GROUP BY 1 ORDER BY 2 DESC",
    "analytic: top orders": "SELECT order_id, sum(price) FROM items GROUP BY 1 ORDER BY 2 DESC LIMIT 10",
    "analytic: window rank": "SELECT count(*) FROM (SELECT rank() OVER (PARTITION BY product ORDER BY quantity) r"
    " FROM items WHERE order_id < 25000) s WHERE r % 2 = 1",
    "analytic: anti-join": "SELECT count(DISTINCT customer) FROM orders o"
    " WHERE NOT EXISTS (SELECT FROM items i WHERE i.order_id = o.id AND price > 90)",
}

# Inserts that are rolled back, into a table with five btree indexes.
INDEXED_TABLE = """CREATE TABLE indexed (a int PRIMARY KEY, b int, c int, d text, e date);
CREATE INDEX ON indexed (b); CREATE INDEX ON indexed (c); CREATE INDEX ON indexed (d); CREATE INDEX ON indexed (e)"""
INDEXED_INSERT = """BEGIN; TRUNCATE indexed; INSERT INTO indexed
SELECT key, key % 100, hashint4(key), 'item ' || key, date '2020-01-01' + key % 999 FROM few LIMIT 8000; ROLLBACK"""

PARALLEL_JOIN = "SELECT count(*) FROM big b JOIN half h ON h.key = b.key % 20000"

LOOKUP = "SELECT grp FROM dim WHERE id = 7"


def lookup_body(times: int) -> str:
    return f"BEGIN FOR i IN 1..{times} LOOP PERFORM grp FROM dim WHERE id = i % 1000; END LOOP; END"


def lookup_loop(times: int) -> str:
    return f"DO $$ {lookup_body(times)} $$"


ARITHMETIC_LINES = 900000
ARITHMETIC = f"""DECLARE a int := 0; b int := 1; BEGIN
    FOR i IN 1..{ARITHMETIC_LINES // 3} LOOP
        a := (a + i) % 1000;
        IF a >= 0 THEN
            b := (b * 3 + a) % 1000;
        END IF;
    END LOOP;
    RETURN b;
END"""
