"""The normalizer by itself: which texts are one statement, what is kept of them, and that no secret is."""

import os
import random
import re

import psycopg2
import pytest

FIRST_SEED = int(os.environ.get("FIRST_SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("SEEDS", 20)))
PARSED, CUT, UNPARSED = range(3)

FUNCTIONS = {
    "write(bytea, int, int)": "bytea",
    "hash(bytea)": "bigint",
    "first(text)": "text",
    "cancel(bytea, int)": "void",
    "steps()": "bigint",
    "tokens(bytea, bool)": "text",
    "core_tokens(text)": "text",
}


class Normalizer:
    def __init__(self, session):
        self.session = session
        for call, result in FUNCTIONS.items():
            session.run(f"CREATE FUNCTION pg_temp.normalizer_{call} RETURNS {result} LANGUAGE c AS 'normalizer'")

    def write_all(self, texts, origin=PARSED, size=100000):
        """Returns an id and the kept bytes for each text, having checked that hashing alone gives the same id."""
        rows = self.session.run(
            "SELECT pg_temp.normalizer_write(t, %s, %s), pg_temp.normalizer_hash(t) FROM unnest(%s) t",
            *(origin, size, [text.encode() if isinstance(text, str) else text for text in texts]),
        )
        written = [(int(id), text) for id, text in (bytes(row[0]).split(b" ", 1) for row in rows)]
        assert origin != PARSED or [id for id, _ in written] == [row[1] for row in rows]
        assert all(id != 0 and len(text) < size for id, text in written)
        return written

    def text(self, text, origin=PARSED, size=100000):
        return self.write_all([text], origin, size)[0][1].decode()

    def ids(self, texts):
        return [id for id, _ in self.write_all(texts)]


@pytest.fixture(scope="module")
def normalizer(cluster):
    with cluster.connect() as session:
        session.set({"client_min_messages": "error"})
        yield Normalizer(session)


def many(item, count, separator=", "):
    return separator.join(item.replace("#", str(number + 1)) for number in range(count))


def lengths(statement, item, separator=", "):
    return [statement.replace("@", many(item, count, separator)) for count in (1, 2, 3, 200)]


def each(statement, *fillings):
    return [statement.replace("@", filling) for filling in fillings]


NAMES = ("a", '"_django_curs_1403_sync_7"', "next", "sa_savepoint_12")

# The texts of each line are one statement, and no two lines are.
STATEMENTS = [
    ["SELECT a FROM t", "select  A\nfrom T;", "/* x */ SELECT/**/a -- y\n FROM t ; ; -- z", "; SELECT a FROM t"],
    ["SELECT a FROM t; SELECT a FROM t"],
    ["SELECT t.a, t.b FROM t", "SELECT t . a , t/**/.b FROM t"],
    each("SELECT a FROM t WHERE b =@", "1", "-1", " + 1.5e-3", "'x'", "E'\\''", "$$x$$", "$1", "$77", "true", "NULL"),
    ["SELECT a FROM t WHERE b = c"],
    each("SELECT a - @, (b) - @, t.limit - @", "1", "-2"),
    ["SELECT a + 1, (b) - 1, t.limit - 1"],
    ["SELECT a - 1, (b) + 1, t.limit - 1"],
    ["SELECT a - 1, (b) - 1, t.limit + 1"],
    each("SELECT CASE WHEN a THEN @ ELSE @ END LIMIT @", "1", "-1", "NULL", "FALSE"),
    each("SELECT a IS DISTINCT FROM @", "1", "NULL", "true"),
    *(["SELECT a IS " + test] for test in ("NULL", "NOT NULL", "TRUE", "NOT TRUE", "FALSE", "NOT FALSE")),
    *([f"SELECT count(*) FROM {table} t"] for table in ("small", "big", "a.big", "b.big", '"Big"', '"BIG"', "á", "Á")),
    *([f"SELECT f({arguments})"] for arguments in ("", "1", "1, 2", "1, 2, 3", "a", "a, a", "a b", "ab")),
    *([f"SELECT {columns}"] for columns in ("1", "1, 2", "1::int", "1::text", "ARRAY[a]", "ARRAY[a, a]", "-$1")),
    *([f"SELECT a, b FROM t {clause}"] for clause in ("ORDER BY 1", "ORDER BY 2", "GROUP BY 1, 2", "GROUP BY 1, 1")),
    *(
        [text]
        for form in (
            *("DISTINCT ON (@) a, b FROM t", "DISTINCT ON (a, @) a, b FROM t", "a, b FROM t ORDER BY (@) ASC"),
            *(f"a, b FROM t GROUP BY {keys}" for keys in ("DISTINCT @", "ALL @", "(a, @)", "ROLLUP (@, a)")),
            *(f"a, b FROM t GROUP BY {keys}" for keys in ("a, cube(a, (@, b))", "GROUPING SETS ((), (a), @)")),
            "a FROM t ORDER BY (SELECT x FROM u ORDER BY @ LIMIT 1)",
            "a, b FROM t ORDER BY (SELECT x FROM u ORDER BY 1), (a, b), @",
        )
        for text in each(f"SELECT {form}", "1", "2")
    ),
    each("SELECT DISTINCT ON (a + @, f(@)) @, cube(@, a) FROM t ORDER BY (@, a) < (b, @), (@) - a", "1", "2"),
    each("SELECT a FROM t GROUP BY ROLLUP (a IN (@), f(a, @)), (SELECT @), t.cube(@) ORDER BY cube(@) <-> a", "1", "2"),
    each("SELECT DISTINCT ON ((a, @)) a FROM t ORDER BY (@, a), cube(@), (@) OPERATOR(+) a, (@) ISNULL", "1", "2"),
    lengths("SELECT a FROM t GROUP BY a UNION VALUES @", "(#)"),
    each("SELECT a FROM t ORDER BY @ - a, f(a, @), @ = a LIMIT @", "1", "2"),
    *([f"SELECT a FROM t WHERE b = 1::{type}"] for type in ("int", "numeric")),
    *([f"SELECT a IN (SELECT {columns} FROM t)"] for columns in ("1, 2, 3", "1, 2, 3, 4")),
    sum((lengths("SELECT a IN (@) AND b = $900", item) for item in ("#", "-#", "$#", "$#::int", "'#'::uuid")), [])
    + ["SELECT a IN (1, NULL, 'x'::public.mood, $1::numeric(10, 2)) AND b = $2"],
    lengths("SELECT a NOT IN (@)", "#"),
    lengths("SELECT (a, b) IN (@)", "(#, 'x')"),
    lengths("SELECT a IN (@)", "lower('#')"),
    lengths("SELECT a IN (@, b)", "#"),
    lengths("SELECT a = ANY (ARRAY[@])", "#")
    + each("SELECT a = ANY (@)", "'{}'", "ARRAY[]", "ARRAY[ARRAY[1], ARRAY[2, 3]]", "ARRAY['x'::date, NULL]"),
    lengths("INSERT INTO t VALUES @ RETURNING id", "(#, 'x')")
    + each(
        "INSERT INTO t VALUES @ RETURNING id",
        "(DEFAULT, NULL), (1, '2020-01-01'::timestamptz), (true, ARRAY[1, 2]::integer[])",
        '($1::VARCHAR(50), $2::TIMESTAMP(3) WITHOUT TIME ZONE), ($3::DOUBLE PRECISION, $4::"Mood")',
    ),
    lengths("INSERT INTO t VALUES @ RETURNING id", "(#, 'x', 3)"),
    lengths("INSERT INTO t VALUES @ RETURNING id", "(#, now())"),
    lengths("INSERT INTO t VALUES @, (1, now()) RETURNING id", "(#, 2)"),
    lengths(
        "INSERT INTO t (a) SELECT p0::VARCHAR FROM (VALUES @) AS imp_sen(p0, sen_counter) ORDER BY sen_counter",
        "($#::VARCHAR, #)",
    ),
    each(
        'INSERT INTO "t" ("a") SELECT * FROM UNNEST((@)::integer[])',
        *("ARRAY[1]", "ARRAY[1,NULL, -3]", "'{NULL}'", "'{1,2}'::int2[]", "'{100000}'::int4[]"),
    ),
    [
        f'UPDATE "t" SET "a" = (CASE {arms} ELSE NULL END)::date WHERE "t"."id" IN (1, 2)'
        for arms in lengths("@", 'WHEN ("t"."id" = #) THEN \'x\'::date', " ")
        + ['WHEN ("t"."id" = 1) THEN NULL WHEN ("t"."id" = 2) THEN \'x\'::date']
    ],
    lengths("SELECT CASE a @ END", "WHEN # THEN CASE WHEN b THEN 1 END", " "),
    ["SELECT CASE WHEN a = 1 THEN 1 WHEN b = 1 THEN 1 END"],
    ["SELECT CASE WHEN a = 1 THEN 1 END"],
    each("UPDATE t SET a = @, b = @ WHERE id = 1", "NULL", "'x'::timestamptz", "false", "ARRAY[1, 2]::int[]"),
    *(
        each(statement, *NAMES)
        for statement in (
            *("DECLARE @ NO SCROLL CURSOR FOR SELECT a FROM t", "DECLARE @ NO SCROLL CURSOR FOR SELECT b FROM t"),
            *("FETCH @", "FETCH FORWARD 2000 FROM @", "FETCH ALL IN @", "MOVE ABSOLUTE -1 IN @", "CLOSE @;"),
            *("DELETE FROM t WHERE CURRENT OF @", "SAVEPOINT @", "RELEASE @", "RELEASE SAVEPOINT @"),
            *("ROLLBACK TO @", "ROLLBACK WORK TO SAVEPOINT @", "PREPARE @ (int) AS SELECT $1", "EXECUTE @"),
            *("DEALLOCATE @", "DEALLOCATE PREPARE @", "CREATE TABLE t AS EXECUTE @ (1)", "BEGIN; SAVEPOINT @; END"),
            "EXPLAIN (ANALYZE) DECLARE @ CURSOR FOR TABLE t",
        )
    ),
    ["EXPLAIN ANALYZE EXECUTE p('x')", "EXPLAIN ANALYZE EXECUTE q('y')"],
    each("PREPARE TRANSACTION @", "'a'", "'b'"),
    *([text] for text in ("CLOSE ALL", "DEALLOCATE ALL", "ROLLBACK", "ROLLBACK AND CHAIN", "ROLLBACK AND NO CHAIN")),
    *([f"CREATE TRIGGER g AFTER INSERT ON t EXECUTE {call}()"] for call in ("FUNCTION f", "FUNCTION g", "PROCEDURE f")),
    *([f"SELECT a FROM t FETCH FIRST 1 ROW {last}"] for last in ("ONLY", "WITH TIES")),
    *([f"DO $$ DECLARE {name} text; BEGIN EXECUTE {name}; END $$"] for name in "ab"),
    ["DO $$ BEGIN PERFORM 1; END $$", "DO $x$begin perform 'x'; /* y */ end;$x$", "DO 'BEGIN PERFORM 2; END'"],
    *([f"SELECT a LIKE $1 ESCAPE '\\' AND {column} LIKE 'x' ESCAPE '\\'"] for column in "bc"),
]


def test_what_was_written_once_has_one_id(normalizer):
    assert [texts for texts in STATEMENTS if len(set(normalizer.ids(texts))) != 1] == []


def test_what_was_written_twice_has_two(normalizer):
    texts = [texts[0] for texts in STATEMENTS]
    ids = normalizer.ids(texts)
    assert [text for text, id in zip(texts, ids) if ids.count(id) > 1] == []


def test_ids_never_change(normalizer):
    """Saved histories and users' dashboards have them."""
    texts = ["COMMIT", 'SELECT "Tábla".a_long_column FROM "Tábla" WHERE b IN (1, 2)', "DO $$ BEGIN END $$", "CLOSE c"]
    assert normalizer.ids(texts) == [-4329538514135884099, -2808940723335969665, 611417764394383386, 179046340984257743]


def test_ids_are_well_mixed(normalizer):
    """The names differ at the ends of the eight-byte pieces that are hashed, where a weak hash cancels out."""
    letters = "abcdefghijklmnop"
    texts = [f"TABLE schema_{a}{b}_table{c}{d}" for a in letters for b in letters for c in letters for d in letters[:4]]
    ids = normalizer.ids(texts)
    assert len(set(ids)) == len(texts)
    assert all(0.47 < sum(id >> bit & 1 for id in ids) / len(ids) < 0.53 for bit in range(64))


@pytest.mark.parametrize(
    "text, kept",
    [
        ("SELECT 'x', $2,\n\t-1, a-1 /* c */ , true;", "SELECT $3, $2,\n\t$4, a-$5 , $6;"),
        ("SELECT a IN (1), b IN (2, 3, 4), 5", "SELECT a IN ($1), b IN ($2, ...), $3"),
        ("SELECT a IN ($1::int, $2::int), $3", "SELECT a IN ($1::int, ...), $3"),
        ("SELECT ARRAY[1, 2, a, 3, 4]", "SELECT ARRAY[$1, ..., a, $2, ...]"),
        ("VALUES (1, DEFAULT), (2, 3), (4, 5) LIMIT 6", "VALUES ($1, $2), ... LIMIT $3"),
        ("SELECT CASE a WHEN 1 THEN 2 WHEN 3 THEN 4 ELSE 5 END", "SELECT CASE a WHEN $1 THEN $2 ... ELSE $3 END"),
        ("FETCH BACKWARD -5 FROM c", "FETCH BACKWARD $1 FROM ?"),
        ("SELECT 1 FROM t WHERE a IS NOT NULL ORDER BY 1", "SELECT 1 FROM t WHERE a IS NOT NULL ORDER BY 1"),
        ("CREATE TABLE t (a int NOT NULL DEFAULT NULL)", "CREATE TABLE t (a int NOT NULL DEFAULT $1)"),
        ("COPY t FROM STDIN (NULL 'x')", "COPY t FROM STDIN (NULL $1)"),
        ("DO LANGUAGE 'plpgsql' $$BEGIN PERFORM 1; END$$", "DO LANGUAGE $1 $$ BEGIN PERFORM $2; END $$"),
        ('DO $$ password = "x" $$ LANGUAGE other', "DO $1 LANGUAGE other"),
        ("DO 'BEGIN PERFORM ''x''; END'", "DO $$ BEGIN PERFORM ... $$"),
        ("DO $$ BEGIN PERFORM 'D'Arcy', 'swordfish', 'O'Neil'; END $$", "DO $$ BEGIN PERFORM ... $$"),
        *(
            (f"DO $$ BEGIN ALTER ROLE joe PASSWORD {secret}; END $$", "DO $$ BEGIN ALTER ROLE joe PASSWORD ... $$")
            for secret in ('"hunter2"', "`hunter2`", "‘hunter2’")
        ),
        ("DO $$ ORDER BY a LOOP RAISE 'x', 1234 $$", "DO $$ ORDER BY a LOOP RAISE $1, $2 $$"),
        (r"SELECT 'C:\', 'x', a", "SELECT $1, $2, a"),
        (r"SELECT 'it\'s', 'x', a", "SELECT $1, $2, a"),
        (r"SELECT a, 'x\', b -- '", "SELECT a, ..."),
        ("", ""),
    ],
)
def test_text_that_is_kept(normalizer, text, kept):
    assert normalizer.text(text) == kept


@pytest.mark.parametrize("quote", ["'", '"', "`", "$$", "$a$", "E'", "U&'", "‘", "“", "/* ' */"])
def test_unparsed_text_ends_at_its_first_quote(normalizer, quote):
    assert normalizer.text(f"SELECT 5, $1, {quote}D{quote}Arcy, $77, swordfish", UNPARSED) == "SELECT $2, $1, ..."


def test_cut_block_keeps_no_body(normalizer):
    assert normalizer.text('DO $$ password = "x" $$ LANG', CUT) == "DO $1 LANG"


def test_long_text_loses_its_middle(normalizer):
    columns = many('"täble"."cölumn_#"', 150)
    for rest in ("FROM a WHERE x = $1", "FROM b WHERE y = $1", f"FROM c WHERE z = $1 GROUP BY {columns}"):
        whole = f"SELECT {columns} {rest}"
        assert normalizer.text(whole, size=len(whole.encode()) + 1) == whole
        for size in range(1000, 1030):
            kept = normalizer.text(whole, size=size)
            assert rest[:19] in kept and size - 16 < len(kept.encode())
            assert re.fullmatch(".+".join(map(re.escape, kept.split(" ... "))), whole)


def test_buffer_of_any_size(normalizer):
    text = (
        "SELECT ééé, b IN (1, 2, 3, 4, 5, 6, 7, 8), c, d, e, f, g, h FROM ééé WHERE i = $1 AND j = 2 AND k AND l AND m"
    )
    written = [normalizer.write_all([text], size=size)[0] for size in range(1, 120)]
    assert {id for id, _ in written} == set(normalizer.ids([text]))
    assert [kept.decode() for _, kept in written][-1] == normalizer.text(text)


@pytest.mark.parametrize(
    "text, first",
    [
        ("; /* ; */ ;SELECT ';', $a$;$a$, \";\" -- ;\n; SELECT 2", "SELECT ';', $a$;$a$, \";\" -- ;\n"),
        ("SELECT 'a; b", "SELECT 'a; b"),
        ("SELECT '" + ";" * 100000 + "'; SELECT 2", "SELECT '" + ";" * 100000 + "'"),
        (";", ""),
    ],
    ids=range(4),
)
def test_first_statement(normalizer, text, first):
    assert normalizer.session.value("SELECT pg_temp.normalizer_first(%s)", text) == first


# Each secret has one of these, and nothing else does.
MARKER = re.compile(rb"zq|987")
CODE = """SELECT a , "b""c" t.é ( ) [ ] IN( ARRAY[ VALUES( CASE WHEN THEN ELSE END NULL - + * / < = :: . ; $1 FETCH
    DECLARE EXECUTE ORDER BY DISTINCT ON ROLLUP SET FROM e x u LANGUAGE""".split()


def random_secret(rng, is_standard):
    def inside(*extras):
        pieces = rng.choices([" zq ", '"', "--", " ", "é", ";", ",", "$", "\n", *extras], k=rng.randrange(6))
        return "zq".join(["", *pieces, ""])

    plain = ["''", "/*", "$$", *(["\\", "\\''"] if is_standard else ["\\\\", "\\'"])]
    return rng.choice(
        [
            lambda: f"'{inside(*plain)}'",
            lambda: "'zq" + ("\\'" if is_standard else "\\''"),
            lambda: f"'zq' -- zq'\n '{inside(*plain)}'",
            lambda: "E'" + inside("\\'", "\\\\", "''") + "'\n'zq\\'zq'",
            lambda: "$$" + inside("'", "\\") + "$$",
            lambda: "$t$" + inside("'", "$$", "$tt$", "$t ") + "$t$",
            lambda: "/*" + inside("'", "/* zq */", "$$") + "*/",
            lambda: "--" + inside("'", "/*").replace("\n", "") + "\n a",
            lambda: rng.choice(["987", "987.987e-987", ".987987", "X'987'", "0x987", "987_987", "N'zq'"]) + "\n/**/",
        ]
    )()


def random_text(rng):
    is_standard = rng.random() < 0.5
    pieces = [rng.choice(CODE) if rng.random() < 0.6 else random_secret(rng, is_standard) for _ in range(25)]

    # 987 alone could be taken for a column's position.
    text = " ".join(pieces).replace("BY", "BY a LIMIT").replace(" 987\n", " 98798\n")
    block = rng.choice(["@"] * 4 + ["DO $b$ @ $b$", 'DO $b$ "zq" zq @ $b$ LANGUAGE other'])
    return block.replace("@", text).encode()


def assert_no_marker(normalizer, texts, origin, size=100000):
    written = normalizer.write_all(texts, origin, size)
    assert [(text, kept) for text, (_, kept) in zip(texts, written) if MARKER.search(kept)] == []
    return [kept for _, kept in written]


@pytest.mark.parametrize("seed", SEEDS)
def test_no_marker_is_kept(normalizer, seed):
    rng = random.Random(seed)
    texts = [random_text(rng) for _ in range(200)]
    kept = assert_no_marker(normalizer, texts, PARSED)
    assert sum(len(text) > 40 for text in kept) > 100
    assert_no_marker(normalizer, texts, PARSED, rng.randrange(1, 80))
    for origin in (CUT, UNPARSED):
        assert_no_marker(normalizer, [text[:end] for text in texts[:8] for end in range(len(text))], origin)

    def unbalance(text):
        at = rng.randrange(len(text))
        return text[:at] + rng.choice([b"'", b'"', b"$$", b"$t$"]) + text[at:]

    assert_no_marker(normalizer, [unbalance(text) for text in texts for _ in range(5)], UNPARSED)


@pytest.mark.parametrize("seed", SEEDS)
def test_secrets_do_not_count_in_the_id(normalizer, seed):
    rng = random.Random(seed)
    texts = [random_text(rng) for _ in range(100)]
    assert normalizer.ids(texts) == normalizer.ids(
        [text.replace(b"zq", b"y").replace(b"987", b"12345") for text in texts]
    )


BITS = [*"''\"$\\-+*/<=!@.:;,()[ \n\r\t{eEbxnUa_é019", "--", "/*", "*/", "$$", "$a$", "U&", "''", "1e", " ", " ", "in"]


@pytest.mark.parametrize("seed", SEEDS)
def test_tokens_are_those_of_cores_scanner(normalizer, seed):
    rng, session = random.Random(seed), normalizer.session
    is_standard = seed % 2 == 0 or session.version >= 19
    texts = ["".join(rng.choices(BITS, k=rng.randrange(1, 14))) for _ in range(1500)]
    texts += [random_text(rng).decode() for _ in range(50)]
    normalizer.write_all(texts)

    # Before 16, a number ends where a word begins, and we take the two for one constant.
    if session.version < 16:
        texts = [text for text in texts if not re.search(r"\d\.?[^\W\d]", text)]
    session.run(
        """CREATE OR REPLACE FUNCTION pg_temp.scan(t text) RETURNS text LANGUAGE plpgsql
        AS 'BEGIN RETURN pg_temp.normalizer_core_tokens(t); EXCEPTION WHEN OTHERS THEN RETURN NULL; END'"""
        + ("" if is_standard else " SET standard_conforming_strings = off")
    )
    rows = session.run(
        "SELECT t, pg_temp.scan(t), pg_temp.normalizer_tokens(textsend(t), %s) FROM unnest(%s) t", is_standard, texts
    )

    # To us, a text that ends in $ or $tag has been cut within a string's delimiter.
    scanned = [row for row in rows if row[1] is not None and not re.search(r"\$\w*\Z", row[0])]
    assert len(scanned) > 300 and [row for row in scanned if row[1] != row[2]] == []


HOSTILE = [
    *(("", unit) for unit in ("+-", "+ ", "<+", "/*", "/**/", "(", ")", "IN(", "ARRAY[", "CASE ", "VALUES(1),", ";")),
    *(
        ("", unit)
        for unit in ("'a'\n", "'a' ", "'\\' ", "1::", "$a ", '"', '"a",', "DO $$a$$;", "DO ", "-/**/", "NULL,")
    ),
    *(("'", "\\"), ("E'", "\\\\\\'"), ("'a'", "\n--"), ("$aaaaaaaa$", "$aaaaaaa"), ("FETCH ", "a "), ("1::a", "(1)")),
    *(("DO $$", "'\\' "), ("ORDER BY ", "1,"), ("a IN (", "$1,1,"), ("", "DO $$'\\'$$;"), ("", "a,b.c ")),
    *(("ORDER BY ", "("), ("", "ORDER BY ("), ("GROUP BY ", "ROLLUP(1),")),
]


@pytest.mark.parametrize("start, unit", HOSTILE)
def test_steps_are_linear_in_the_text(normalizer, start, unit):
    def count(repeats):
        text = start + unit * repeats + " '$$"
        normalizer.session.value("SELECT pg_temp.normalizer_steps()")
        normalizer.session.value("SELECT pg_temp.normalizer_first(%s)", text)
        for origin in (PARSED, UNPARSED):
            normalizer.write_all([text, text.replace(" '$$", "$$"), text[:-4]], origin, 100)
        return normalizer.session.value("SELECT pg_temp.normalizer_steps()") / len(text)

    short, long = count(1000), count(16000)
    assert 0.5 < long < 500 and short / 2 < long < short * 2


@pytest.mark.parametrize("start, unit", [("", "ab, "), ("", " "), ("/*", "a"), ("'", "''"), ("", "+"), ("$$", "$a")])
def test_cancel_is_seen_every_few_kilobytes(normalizer, start, unit):
    cancel = "SELECT pg_temp.normalizer_cancel(textsend(%s || repeat(%s, %s)), 200)"
    normalizer.session.run(cancel, start, unit, 10)
    with pytest.raises(psycopg2.errors.QueryCanceled):
        normalizer.session.run(cancel, start, unit, 2000000)
