"""A month of busy statements in too little memory: what gives way, what stays exact, and what is known to be lost."""

import psycopg2
import pytest

from busy_month import CALLS, ROWS, microseconds, write_busy_month
from histories import history_server, restart_worker
from profiles import select

QUIET = "pg_tsc_instr.history = off"


def month_in(megabytes, statements):
    """Returns a fixture for a session whose window(a, b) is from a to b hours before the end of the month."""

    @pytest.fixture(scope="module")
    def month():
        name = f"month_{megabytes}"
        with history_server(name) as server:
            pass
        end = write_busy_month(server.data, statements)
        with history_server(name, QUIET, f"pg_tsc_instr.history_memory = {megabytes}MB") as server:
            with server.connect() as session:
                restart_worker(session)
                moment = f"timestamptz '2000-01-01 UTC' + '{10 * end}s' - interval '%s hours'"
                session.window = lambda since, until=0: f"{moment % since}, {moment % until}"
                assert "setting aside" not in server.log()
                yield session

    return month


default = month_in(64, 200)
small = month_in(8, 60)


def by_rank(session, call):
    return {
        int(row.query.split("_")[-1].split()[0]) if "table_" in row.query else None: row
        for row in select(session, call)
    }


def seconds(rank, hours):
    return pytest.approx(microseconds(rank) * 360 * hours / 1e6, abs=0.001)


def test_the_default_memory_keeps_200_statements_for_a_day_and_20_for_a_month(default):
    assert default.value("SELECT dealloc FROM pg_tsc_history_info()") > 0
    for hours, ranks in ((23, range(200)), (720, range(20))):
        top, calls = (by_rank(default, f"pg_tsc_{view}({default.window(hours)})") for view in ("top", "calls"))
        for rank in ranks:
            count = 360 * hours * CALLS
            assert (top[rank].seconds, top[rank].calls) == (seconds(rank, hours), count)
            assert (calls[rank].calls, calls[rank].rows, calls[rank].max_ms) == (count, ROWS * count, 20)
            assert 1.5 < calls[rank].p50_ms < 1.8 and 14 < calls[rank].p99_ms < 17
    rows = select(default, f"pg_tsc_calls({default.window(23, 22.5)}, '1 min')")
    assert len(rows) == 200 * 30 and {row.calls for row in rows} == {6 * CALLS}
    assert len(by_rank(default, f"pg_tsc_load({default.window(23)})")) == 200


@pytest.mark.parametrize("view", ["load", "calls"])
def test_a_step_that_gives_too_many_rows_gets_the_remedy(default, view):
    with pytest.raises(psycopg2.errors.InvalidParameterValue, match="more than 500000 rows.*\n.*longer step"):
        default.run(f"SELECT * FROM pg_tsc_{view}({default.window(168)}, '10s')")
    assert default.value(f"SELECT count(*) FROM pg_tsc_{view}({default.window(0.1)}, '10s')") >= 36 * 200


@pytest.mark.parametrize("since, until", [(720, 0), (200, 190), (30, 29.5), (5.5, 5), (1, 0), (0.1, 0)])
def test_no_time_is_lost_and_each_count_is_exact_or_null(small, since, until):
    window, hours = small.window(since, until), since - until
    true = sum(map(microseconds, range(60))) * 360 * hours / 1e6
    for view in ("top(%s)", "load(%s)", "load(%s, '10 min')", "top_by('action', %s)", "top_by('table', %s)"):
        assert small.value(f"SELECT sum(seconds) FROM pg_tsc_{view % window}") == pytest.approx(true, abs=0.1), view
    count = round(360 * hours * CALLS)
    rows = select(small, f"pg_tsc_calls({window})")
    assert {(row.calls, row.rows) for row in rows} <= {(count, ROWS * count), (None, None)}
    assert {row.calls for row in select(small, f"pg_tsc_top({window})")} <= {count, None}
    assert {row.calls for row in select(small, f"pg_tsc_calls({window}, '1 hour')")} <= {min(count, 360 * CALLS), None}
    assert by_rank(small, f"pg_tsc_top({window})")[0].seconds == seconds(0, hours)
    if since <= 1:
        assert [row.calls for row in rows] == [count] * 60 and all(1.5 < row.p50_ms < 1.8 for row in rows)


def test_slow_calls_and_holds_are_thinned_fairly(small):
    slow = select(small, "pg_tsc_slowest()")
    assert len(slow) < 5000 and len({call.query for call in slow}) == 60
    assert max(call.ms for call in slow) == pytest.approx(10053.45, abs=0.02)
    recent = select(small, f"pg_tsc_slowest({small.window(0.1)})")
    assert sum("table_0 " in call.query for call in recent) == 36 and 70 <= len(recent) <= 72
    other, first, *rest = select(small, f"pg_tsc_blockers({small.window(0.1)})")
    assert (first.relation, first.seconds) == ("table_0", 0.036)

    # The made-up holds explain little of the waits, as if the others had been dropped.
    rows = select(small, f"pg_tsc_history_nodes({small.window(0.1)})")
    blocked_ms = sum(row.self_ms for row in rows if row.label.startswith("Blocked by"))
    assert other.query == "other" and blocked_ms > 1000
    assert sum(holder.seconds for holder in (other, first, *rest)) == pytest.approx(blocked_ms / 1000, abs=0.001)
