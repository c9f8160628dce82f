"""Seeded random queries. Every subquery has the columns id, a and b, and a bounded cost."""

from harness import PARALLEL

SWITCHES = "seqscan indexscan indexonlyscan bitmapscan hashjoin mergejoin hashagg sort material memoize".split()

FORMS = [
    "SELECT * FROM ({0}) s WHERE {filter}",
    "SELECT * FROM ({0}) s ORDER BY {column}, id, a, b LIMIT {number}",
    "SELECT DISTINCT id % {number} AS id, a, b FROM ({0}) s",
    "SELECT min(id) AS id, a, count(*)::int AS b FROM ({0}) s GROUP BY a",
    "SELECT id, a, rank() OVER (PARTITION BY a ORDER BY id)::int AS b FROM ({0}) s",
    "SELECT s.id, d.a, s.b FROM ({0}) s {join} JOIN dims d ON d.id = s.{column}",
    "SELECT s.id, t.a, s.b FROM ({0}) s {join} JOIN (SELECT id, min(a) AS a FROM ({1}) u GROUP BY 1) t USING (id)",
    "SELECT * FROM ({0}) s WHERE {column} IN (SELECT id FROM ({1}) t)",
    "SELECT * FROM ({0}) s WHERE NOT EXISTS (SELECT FROM dims WHERE id = s.{column} AND {filter})",
    "SELECT id, (SELECT b FROM dims WHERE id = s.a) AS a, b FROM (SELECT * FROM ({0}) u ORDER BY 1, 2, 3 LIMIT 500) s",
    "SELECT * FROM ({0}) s WHERE a <= (SELECT max(a) FROM ({1}) t)",
    "({0}) {set_operation} ({1})",
    "WITH c AS MATERIALIZED ({0}) SELECT * FROM c WHERE id IN (SELECT a FROM c)",
]


def random_filter(rng):
    column, number = rng.choice(["id", "a", "b"]), rng.randint(1, 50)
    return rng.choice([f"{column} > {number}", f"{column} % {number} = 0", f"(a = {number} OR b < {number % 9})"])


def random_query(rng, depth=3):
    if depth == 0:
        return f"SELECT id, a, b FROM {rng.choice(['facts', 'dims', 'parts'])} WHERE id < 6000 AND {random_filter(rng)}"
    return rng.choice(FORMS).format(
        random_query(rng, depth - 1),
        random_query(rng, rng.randrange(depth)),
        filter=random_filter(rng),
        column=rng.choice(["id", "a", "b"]),
        number=rng.randint(1, 3000),
        join=rng.choice(["INNER", "LEFT", "RIGHT", "FULL"]),
        set_operation=rng.choice(["UNION", "UNION ALL", "EXCEPT", "INTERSECT ALL"]),
    )


def random_settings(rng):
    settings = {f"enable_{name}": "off" for name in SWITCHES if rng.random() < 0.2}
    return settings | {"work_mem": rng.choice(["64kB", "4MB"])} | (PARALLEL if rng.random() < 0.15 else {})
