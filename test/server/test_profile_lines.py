"""Functions are rows, and so are PL/pgSQL's lines."""

import psycopg2
import pytest

from profiles import OVERFLOW, profile_of, profile_of_failure


@pytest.fixture(params=["auto", "tsc_ordered", "sampled"])
def db(db, request):
    db.set({"pg_tsc_instr.profile": "all", "pg_tsc_instr.mode": request.param})
    return db


def define(session, signature, source, language="plpgsql"):
    session.run(f"CREATE FUNCTION pg_temp.{signature} LANGUAGE {language} AS $f${source}$f$")


def lines(profile, function):
    return [(row.label, row.loops) for row in profile.children(profile.one(function))]


def test_line_that_grows_a_text(db):
    define(
        db,
        "render() RETURNS int",
        """DECLARE page text := ''; w text := repeat('w', 100); BEGIN
            FOR i IN 1..12000 LOOP
                page := page || w;
                CONTINUE WHEN i > 0;
            END LOOP;
            RETURN length(page);
        END""",
    )
    profile = profile_of(db, "SELECT pg_temp.render()")
    line, function = profile.one("line 3: assignment"), profile.one("render")
    assert (line.kind, function.kind, function.loops) == ("line", "function", 1)
    assert profile.path(line) == ["Result", "render", line.label] and line.self_ms > 0.85 * profile.top.total_ms
    assert lines(profile, "render") == [
        ("line 2: FOR with integer loop variable", 1),
        ("line 3: assignment", 12000),
        ("line 4: CONTINUE", 12000),
        ("line 6: RETURN", 1),
    ]


def test_function_in_a_filter_is_not_the_scans_time(db):
    loop = "DECLARE x float8 := 0; BEGIN FOR i IN 1..2000 LOOP x := x + sqrt(i * id); END LOOP; RETURN x; END"
    define(db, "score(id int) RETURNS float8", loop)
    profile = profile_of(db, "SELECT count(*) FROM facts WHERE id < 300 AND pg_temp.score(id) > 0.5")
    scan, score = profile.one("Index"), profile.one("score")
    assert (score.parent, score.loops) == (scan.id, 299) and score.total_ms > 0.8 * profile.top.total_ms


def test_hot_lines_share_their_time_truly(db):
    define(
        db,
        "f() RETURNS void",
        """DECLARE b bool; i int := 0; BEGIN
            WHILE i < 6000 AND meddler_spin(10, 0, i) LOOP
                b := meddler_spin(30, 1, i);
                i := i + 1;
            END LOOP;
        END""",
    )
    db.run("SELECT meddler_spun_ms(0), meddler_spun_ms(1)")
    profile = profile_of(db, "SELECT pg_temp.f()")
    truths = db.run("SELECT meddler_spun_ms(0), meddler_spun_ms(1)")[0]
    for line, truth_ms in zip((profile.one("line 2: WHILE"), profile.one("line 3")), truths):
        assert line.self_ms > truth_ms - 2.5 * line.error_ms - 1
    assert db.value("SHOW pg_tsc_instr.mode") != "sampled" or profile.one("line 3").error_ms > 0


def test_explain_counts_lines_in_the_node_that_called_them(db):
    """The node and the function are hot by then, and the line that sleeps is not."""
    define(db, "f(id int) RETURNS bool", "BEGIN IF id = 19000 THEN\nPERFORM pg_sleep(0.2); END IF; RETURN true; END")
    scan = db.explain("SELECT count(*) FROM facts WHERE pg_temp.f(id)")["Plan"]["Plans"][0]
    assert scan["Actual Total Time"] >= 200


def test_lines_stand_in_the_order_of_the_source(db):
    body = "BEGIN FOR i IN 1..2 LOOP\nIF i = 2 THEN\nPERFORM; ELSE\nPERFORM; PERFORM; END IF; END LOOP; END"
    profile = profile_of(db, f"DO $${body}$$")
    assert [label.split(":")[0][-1] for label, _ in lines(profile, "inline_code_block")] == list("12344")


def test_statements_that_differ_in_a_constant_are_one_row(db):
    loop = "FOR i IN 1..12000 LOOP EXECUTE format('SELECT a FROM facts WHERE id = %s', i); END LOOP"
    profile = profile_of(db, f"DO $$ BEGIN {loop};\nPERFORM pg_sleep(0.01); END $$")
    lookup = profile.one("SELECT a FROM facts")
    assert (lookup.label[-2:], lookup.loops, lookup.rows) == ("$1", 12000, 12000)
    assert profile.path(lookup)[1] == "line 1: EXECUTE" and profile.one("SELECT pg_sleep") and not profile.all(OVERFLOW)


def test_handlers_lines_follow_a_caught_error(db):
    define(db, "inner_one(n int) RETURNS int", "BEGIN\nRETURN 1 / n; END")
    define(
        db,
        "f() RETURNS void",
        """DECLARE x text; BEGIN FOR i IN 1..3 LOOP
            BEGIN
                x := pg_temp.inner_one(i - i);
            EXCEPTION WHEN division_by_zero THEN
                x := pg_sleep(0.02);
            END;
            x := pg_sleep(0.04);
        END LOOP; END""",
    )
    profile = profile_of(db, "SELECT pg_temp.f()")
    assert profile.one("line 5").self_ms >= 59 and profile.one("line 7").self_ms >= 119
    assert profile.path(profile.all("line 2: RETURN")[0])[1:-1] == ["f", "line 3: assignment", "inner_one"]
    assert [loops for _, loops in lines(profile, "f")] == [1, 3, 3, 3, 3]


@pytest.mark.parametrize("second", ["PERFORM 1 / a FROM dims", "x := 1 / x"])
def test_it_stopped_at_the_error_that_was_not_caught(db, second):
    first = "BEGIN PERFORM 1 / a FROM facts; EXCEPTION WHEN division_by_zero THEN END"
    sql = f"DO $$ DECLARE x int := 0; BEGIN {first};\n{second}; END $$"
    active = profile_of_failure(db, sql, psycopg2.errors.DivisionByZero).active()
    assert active[2].startswith("line 2") and active[-1] in ("Seq Scan on dims", "line 2: assignment")


def test_function_that_is_replaced_while_the_statement_runs(db):
    replace = "CREATE OR REPLACE FUNCTION pg_temp.f() RETURNS void LANGUAGE plpgsql AS %L"
    body = "'BEGIN ' || repeat(E'\\nPERFORM;', n * 50) || ' END'"
    loop = f"FOR n IN 1..3 LOOP EXECUTE format('{replace}', {body}); PERFORM pg_temp.f(); END LOOP"
    profile = profile_of(db, f"DO $$ BEGIN {loop}; END $$")
    assert [len(profile.children(row)) for row in profile.rows if row.label == "f"] == [50, 100, 150]


def test_sql_functions_have_a_row_each_by_name(db):
    for name, seconds in (("one", 0.02), ('"two ""2"""', 0.06)):
        body = f"BEGIN ATOMIC SELECT count(pg_sleep({seconds})) FROM dims WHERE id + 0 = 1; END"
        db.run(f"CREATE FUNCTION pg_temp.{name}() RETURNS bigint {body}")
    profile = profile_of(db, 'SELECT pg_temp.one(), pg_temp."two ""2"""()')
    one, two = [row for row in profile.rows if row.kind == "function"]
    assert (one.label, two.label, one.loops, one.parent) == ("one", 'two "2"', None, profile.one("Result").id)
    assert one.total_ms >= 19 and two.total_ms >= 59


def test_sql_function_is_still_inlined(db):
    define(db, "twice(n int) RETURNS int", "SELECT 2 * n", "sql")
    plan = db.explain("SELECT FROM dims WHERE pg_temp.twice(a) = 4")
    assert plan["Plan"]["Filter"] == "((2 * a) = 4)"


@pytest.mark.parametrize(
    "language, body",
    [
        ("plperl", "select(undef, undef, undef, 0.03); spi_exec_query('TABLE dims'); 1"),
        ("plpython3u", "import time; time.sleep(0.03); plpy.execute('TABLE dims'); return 1"),
    ],
)
def test_other_languages(db, language, body):
    if not db.run("SELECT FROM pg_available_extensions WHERE name = %s", language):
        pytest.skip(f"this server has no {language}")
    db.run(f"BEGIN; CREATE EXTENSION IF NOT EXISTS {language}")
    define(db, "f() RETURNS int", body, language)
    profile = profile_of(db, "SELECT pg_temp.f() FROM generate_series(1, 3)")
    (function,) = [row for row in profile.rows if row.kind == "function"]
    assert (function.label, function.loops, profile.one("TABLE dims").parent) == ("f", 3, function.id)
    assert function.self_ms >= 89


def test_security_definer_function_has_one_row(db):
    define(db, "f() RETURNS int SECURITY DEFINER", "BEGIN RETURN 1; END")
    assert [row.label for row in profile_of(db, "SELECT pg_temp.f()").rows if row.kind == "function"] == ["f"]


def test_load_in_the_middle_of_a_function(connect):
    session = connect("")
    session.run("DO $$ BEGIN IF true THEN LOAD 'pg_tsc_instr'; EXECUTE 'EXPLAIN ANALYZE SELECT nap(0)'; END IF; END $$")
    assert session.run("SELECT label FROM pg_tsc_profile_nodes() WHERE kind = 'function'") == [("nap",)]
    assert session.status()["plpgsql_lines"] == "yes"


def test_function_that_is_replaced_between_its_calls(db):
    replace = "CREATE OR REPLACE FUNCTION pg_temp.g() RETURNS int LANGUAGE plpgsql AS 'BEGIN %s RETURN 1; END'"
    profile = profile_of(
        db,
        f"""DO $$ BEGIN FOR i IN 1..6 LOOP
            EXECUTE format($f${replace}$f$, repeat(chr(10), i)); PERFORM pg_temp.g();
        END LOOP; END $$""",
    )
    assert lines(profile, "g") == [(f"line {number}: RETURN", 1) for number in range(2, 8)]
