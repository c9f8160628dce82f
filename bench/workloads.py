"""The data and the queries. Each query takes about 40 ms."""

BASIC_DATA = """
CREATE EXTENSION pg_tsc_instr;
CREATE TABLE big AS SELECT g AS key FROM generate_series(1, 1000000) g;
CREATE TABLE dim AS SELECT g AS id, g % 10 AS grp FROM generate_series(0, 999) g;
CREATE UNIQUE INDEX ON dim (id);
"""

COUNT = "SELECT count(*) FROM big"

BASIC = {
    "count": COUNT,
    "nested loop": "SELECT count(*) FROM (SELECT key FROM big LIMIT 500) a, dim b WHERE a.key <> b.id",
    "hash join": "SELECT grp, count(*) FROM (SELECT * FROM big LIMIT 200000) l"
    " JOIN dim d ON d.id = l.key % 1000 GROUP BY 1",
}

SHOP_DATA = """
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


def _stack_of_limits(depth: int, rows: int) -> str:
    query = "SELECT key FROM big"
    for _ in range(depth):
        query = f"SELECT * FROM ({query} LIMIT {rows}) s"
    return f"SELECT count(*) FROM ({query}) s"


SHAPES = {
    "deep: 20 Limit nodes": _stack_of_limits(20, 200000),
    "deep: 8 joins": "SELECT count(*) FROM (SELECT key % 1000 AS id FROM big LIMIT 80000) b "
    + " ".join(f"JOIN dim d{i} USING (id)" for i in range(8)),
    "rescans: index lookups": "SELECT sum((SELECT grp FROM dim WHERE id = key % 1000))"
    " FROM (SELECT key FROM big LIMIT 50000) b",
    "rescans: tiny subplan": "SELECT sum((SELECT max(x) FROM (VALUES (key), (1), (2)) v(x)))"
    " FROM (SELECT key FROM big LIMIT 80000) b",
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

PARALLEL_DATA = "CREATE TABLE half AS SELECT key FROM big LIMIT 20000"
PARALLEL_JOIN = "SELECT count(*) FROM big b JOIN half h ON h.key = b.key % 20000"

LOOKUP = "SELECT grp FROM dim WHERE id = 7"
