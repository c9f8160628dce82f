"""docs/reference.md against the catalog of a server, and its Grafana panels against a known load."""

import re
from datetime import timedelta, timezone

import pytest

from harness import ROOT
from histories import Clock, history_server, reader_of, timed

PAGE = (ROOT / "docs/reference.md").read_text()
SECTIONS = {name.removesuffix("()"): body for name, body in re.findall(r"^#+ (.*?)\n(.*?)(?=^#|\Z)", PAGE, re.M | re.S)}

# A function that takes "internal" is a part of an aggregate, and SQL cannot call it.
MEMBERS = """
WITH member AS (
    SELECT classid, objid FROM pg_depend JOIN pg_extension e ON e.oid = refobjid
    WHERE refclassid = 'pg_extension'::regclass AND deptype = 'e' AND extname = 'pg_tsc_instr'
)
SELECT proname::text, coalesce(proargnames[1:pronargs], '{}'), coalesce(proargnames[pronargs + 1:], '{}')
FROM member JOIN pg_proc p ON (p.tableoid, p.oid) = (classid, objid)
WHERE 'internal'::regtype <> ALL (proargtypes)
UNION ALL
SELECT relname::text, NULL, ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid ORDER BY attnum)
FROM member JOIN pg_class c ON (c.tableoid, c.oid) = (classid, objid)
WHERE relkind = 'v'
"""


@pytest.fixture(scope="module")
def clock():
    return Clock("reference")


@pytest.fixture(scope="module")
def cluster(clock):
    with history_server("reference", fake=clock.fake) as running:
        yield running


def first_cells(heading, title):
    """Returns the first cell of each row of a section's table, which is found by the title of its first column."""
    table = re.search(rf"^\| {title} \|.*\n.*\n((?:\|.*\n)+)", SECTIONS[heading], re.M)
    return [row.split("|")[1].strip(" `") for row in table[1].splitlines()] if table else []


def test_each_function_and_view_has_its_arguments_and_a_row_for_each_column(reader):
    members = reader.run(MEMBERS)
    assert len(members) > 25
    assert [name for name, _, _ in members if name not in SECTIONS] == []
    for name, arguments, columns in members:
        assert first_cells(name, "column") == columns, name
        if arguments is not None:
            signature = re.match(rf"\n`{name}\((.*)\)`", SECTIONS[name])[1]
            assert re.findall(r"(?:^|, )(\w+)", signature) == arguments, name


def test_each_setting_has_a_row(reader):
    settings = reader.run("SELECT name FROM pg_settings WHERE starts_with(name, 'pg_tsc_instr.')")
    assert sorted(first_cells("Settings", "setting")) == sorted(name for name, in settings)


@pytest.fixture(scope="module")
def load(cluster, clock):
    """Sleeps in two steps of ten seconds. Returns the start of each step, with the latencies that the client saw."""
    steps = {}
    with cluster.connect() as session, reader_of(cluster) as reader:
        for sleeps in ([0.2, 0.2, 0.2, 1], [0.5]):
            start = reader.value(f"SELECT {clock.begin_step(reader)}")
            steps[start] = [timed(session, f"SELECT pg_sleep({sleeps[0]})")]
            steps[start] += [timed(session, f"SELECT pg_sleep({seconds}), 1") for seconds in sleeps[1:]]
        clock.begin_step(reader)
        yield reader, steps


def panel(heading, reader, steps, interval_ms):
    """Runs a panel's SQL. Grafana puts in the times as quoted RFC 3339 in UTC, and the interval as a bare number."""
    sql = re.search(r"```pgsql\n(.*?)```", SECTIONS[heading], re.S)[1]
    for macro, time in ("$__timeFrom()", min(steps)), ("$__timeTo()", max(steps) + timedelta(seconds=9)):
        sql = sql.replace(macro, f"'{time.astimezone(timezone.utc):%Y-%m-%dT%H:%M:%SZ}'")
    return reader.run(sql.replace("$__interval_ms", str(interval_ms)))


def by_period(steps, seconds):
    periods = {}
    for start, latencies in steps.items():
        periods.setdefault(start - timedelta(seconds=start.timestamp() % seconds), []).extend(latencies)
    return periods


each_interval = pytest.mark.parametrize("interval_ms, seconds", [(200, 10), (15000, 20), (3600000, 3600)])


@each_interval
def test_the_panel_of_active_sessions(load, interval_ms, seconds):
    reader, steps = load
    rows = panel("Active sessions by wait", reader, steps, interval_ms)
    assert None not in [metric for _, metric, _ in rows]
    sleeping = {time: sessions for time, metric, sessions in rows if metric == "Timeout:PgSleep"}
    expected = {time: sum(latencies) / 1000 / seconds for time, latencies in by_period(steps, seconds).items()}
    assert sleeping == pytest.approx(expected, rel=0.3)


@each_interval
def test_the_panel_of_latency(load, interval_ms, seconds):
    reader, steps = load
    rows = panel("Latency", reader, steps, interval_ms)
    periods = by_period(steps, seconds)
    assert [row[0] for row in rows] == list(periods)
    for time, *figures in rows:
        latencies = periods[time]
        mean_ms, worst_p99_ms, max_ms = map(float, figures)
        assert mean_ms == pytest.approx(sum(latencies) / len(latencies), rel=0.15)
        assert (worst_p99_ms, max_ms) == pytest.approx((max(latencies),) * 2, rel=0.25)
