"""Functions and operator classes that sleep for a known time. See modules/sleepy.c."""

from histories import History

SCHEMA = """
CREATE FUNCTION sleepy(value anyelement, us int) RETURNS anyelement AS 'sleepy', 'sleepy_call' LANGUAGE C PARALLEL SAFE;
CREATE FUNCTION sleepy_ms() RETURNS float8 AS 'sleepy' LANGUAGE C;
CREATE FUNCTION routine_owner(regclass) RETURNS text AS 'sleepy', 'sleepy_routine_owner' LANGUAGE C;
CREATE FUNCTION wrap_index(regclass) RETURNS void AS 'sleepy', 'sleepy_wrap_index' LANGUAGE C;
"""

# What a row may have beyond its sleeps: the work between them, and a wait for a CPU on a busy machine.
SLACK_MS = 40


def create_sleepy_class(session, method, model, slow_function):
    """Creates the operator class sleepy_METHOD, which is like "model" but for one support function that sleeps."""
    ((family, indexed, stored),) = session.run(
        """SELECT opcfamily, opcintype::regtype::text, nullif(opckeytype, 0)::regtype::text
        FROM pg_opclass c JOIN pg_am a ON a.oid = opcmethod WHERE amname = %s AND opcname = %s""",
        method,
        model,
    )
    items = [f"STORAGE {stored}"] if stored else []
    for number, oid, signature, arguments, result in session.run(
        """SELECT amprocnum, p.oid, p.oid::regprocedure::text, oidvectortypes(proargtypes), prorettype::regtype::text
        FROM pg_amproc JOIN pg_proc p ON p.oid = amproc
        WHERE amprocfamily = %s AND amproclefttype = %s::regtype AND amprocrighttype = amproclefttype""",
        family,
        indexed,
    ):
        if number == slow_function:
            signature = f"{method}_{oid}({arguments})"
            session.run(f"CREATE FUNCTION {signature} RETURNS {result} AS 'sleepy', 'sleepy_support' LANGUAGE C STRICT")
        items.append(f"FUNCTION {number} ({indexed}, {indexed}) {signature}")
    for number, operator in session.run(
        """SELECT amopstrategy, amopopr::regoperator::text FROM pg_amop
        WHERE amopfamily = %s AND amoplefttype = %s::regtype AND amoprighttype = amoplefttype AND amoppurpose = 's'""",
        family,
        indexed,
    ):
        items.append(f"OPERATOR {number} {operator}")
    session.run(f"CREATE OPERATOR CLASS sleepy_{method} FOR TYPE {indexed} USING {method} AS {', '.join(items)}")


def slept_ms(session):
    """Returns how long the session has slept since the last call. This replaces its last profile."""
    return session.value("SELECT sleepy_ms()")


def assert_has_sleeps(row, ms, profile):
    """The row has those sleeps and little else. An estimate may be off by twice its stated error."""
    assert ms >= 50, "too short to tell"
    assert 0.98 * ms - 2 * row.error_ms <= row.self_ms <= 1.2 * ms + 2 * row.error_ms + SLACK_MS, f"{ms} in {profile}"


def assert_history_has_sleeps(reader, ms, *path):
    """The history's row at the end of that path has those sleeps, and no other row has any. Returns the row."""
    history = History(reader)
    row = history.one(*path)
    slept = row.waits["Timeout:PgSleep"]
    assert 0.8 * ms - history.slack_ms <= slept <= 1.2 * ms + history.slack_ms, f"{ms} in {history}"
    assert slept >= 0.95 * history.waited("Timeout:PgSleep"), history
    return row
