"""A stated error takes in the sampler's bias, and output for reading shows only the digits that the error leaves."""

import re
from decimal import Decimal
from math import floor, log10, sqrt

import pytest

from harness import AUTO_EXPLAIN, PARALLEL
from histories import History, history_cluster, history_server
from history_file import COUNTS, NAME, OTHER, STATEMENT, entry, node, one_step, present_beat, texts
from plans import estimate_notices
from profiles import LogTail, Profile, bias_of_tight_loop, profile_of, running_ms, select

# On a slow machine the worker would stretch a shorter one, to stay within its share of a core.
INTERVAL_MS = 10

cluster = history_cluster(
    "pg_tsc_instr.mode = sampled",
    f"pg_tsc_instr.history_interval = {INTERVAL_MS}ms",
    "shared_preload_libraries = 'auto_explain, pg_stat_statements, pg_tsc_instr'",
    schema="CREATE UNLOGGED TABLE bare AS SELECT generate_series(1, 500000) AS id; ANALYZE",
)

TIGHT = "SELECT sum(n) FROM generate_series(1, 12) g, LATERAL (SELECT count(*) + g FROM bare) c(n)"


def points_in(message):
    return int(re.search(r"can be off by (\d+) points", message)[1])


@pytest.mark.parametrize("is_parallel", [False, True])
def test_the_error_of_a_tight_loop_does_not_shrink_to_that_of_chance(connect, is_parallel):
    """A busy machine can keep the sampler away and so widen the error, so one run within the upper bound is enough."""
    db = connect()
    db.set(PARALLEL | {"parallel_leader_participation": "off"} if is_parallel else {})
    sql = "SELECT count(*) FROM bare, generate_series(1, 12)" if is_parallel else TIGHT
    scan = "Function Scan" if is_parallel else "Seq Scan"

    def error_as_share():
        db.run(f"EXPLAIN ANALYZE {sql}")
        nodes = [row for row in Profile(db).rows if row.kind == "node"]
        (node,) = [row for row in nodes if row.label.startswith(scan)]
        all_ms = sum(row.self_ms for row in nodes)
        bias_ms = min(bias_of_tight_loop(node.self_ms, sum(map(running_ms, nodes))), node.rows * 15e-6)
        assert node.error_ms > 0.9 * bias_ms > 0
        assert points_in(estimate_notices(db)[-1]) >= 90 * bias_ms / all_ms
        return node.error_ms / all_ms

    assert any(error_as_share() < 0.2 for _ in range(5))


def test_no_message_offers_another_mode(cluster, connect):
    db = connect()
    db.set(AUTO_EXPLAIN | {"auto_explain.log_min_duration": 0})
    log = LogTail(cluster)
    db.run(f"EXPLAIN ANALYZE {TIGHT}")
    messages = estimate_notices(db) + log.entries("can be off by")
    assert len(messages) == 2 and all(points_in(text) >= 5 and "pg_tsc_instr.mode" not in text for text in messages)


def test_the_history_allows_for_bias_in_running_time_but_not_in_waits(reader, connect):
    db = connect()
    db.run(TIGHT)
    db.run("SELECT max(nap(0.2, g)::int) FROM generate_series(1, 2) g WHERE nap(0.2, g) IS NOT NULL")
    history = History(reader)
    scan = history.one("Seq Scan on bare")
    plan = next(row for row in history.all("Plan") if row.path == scan.path[:2])
    sleeper = max(history.all("Function Scan"), key=lambda row: row.self_ms)

    def chance_ms(row):
        return 1.96 * sqrt(INTERVAL_MS * row.self_ms)

    bias_ms = bias_of_tight_loop(scan.self_ms, plan.total_ms)
    assert scan.error_ms == pytest.approx(chance_ms(scan) + bias_ms, rel=0.1)
    assert sleeper.error_ms == pytest.approx(chance_ms(sleeper), rel=0.1)


def test_the_history_allows_for_samples_that_disagree_with_the_latencies_of_short_statements():
    """Each statement was measured at 100 s. It has its calls, and the sampled seconds and the bias of two phases."""
    statements = {
        "sampled too often": (10**7, (150, 80), (30, 30)),
        "sampled too rarely": (10**7, (15, 60), (5, 20)),
        "off by chance": (10**7, (70, 0), (31, 0)),
        "off by more than waking explains": (10**6, (150, 50), (30, 30)),
        "long, with parallel workers": (1000, (150, 0), (30, 0)),
        "one call still waits": (10**7, (70, 0), (31, 0)),
    }
    nodes, entries = [], []
    for index, (label, (calls, *phases)) in enumerate(statements.items()):
        top = 2 + 3 * index
        nodes += node(STATEMENT, -1, top) + texts(label.encode())
        entries += [entry(top, kind, count, COUNTS) for kind, count in enumerate([calls, calls, 100 * 10**6])]
        for number, (seconds, _) in enumerate(phases, top + 1):
            nodes += node(OTHER, top, number) + texts(b"%d s" % seconds)
            entries.append(entry(number, 0, seconds * 10**6))
    entries.append(entry(top, 1, 30 * 10**6))  # the wait "Other", in the last statement's own row
    with history_server("made_up") as server:
        pass
    (server.data / NAME).write_bytes(one_step(present_beat() - 3, nodes, entries))
    with history_server("made_up") as server, server.connect() as reader:
        history = History(reader)
    for label, (_, *phases) in statements.items():
        for seconds, bias in phases:
            chance_ms = 1.96 * sqrt(INTERVAL_MS * 1000 * seconds)
            assert history.one(label, f"{seconds} s").error_ms == pytest.approx(chance_ms + 1000 * bias, abs=1)


def assert_rounded(shown, note, row):
    """The note's error has a digit or two and is no less than the true one. The time ends at the same place."""
    error = Decimal(re.search(r"\+/-([\d.]+)\sms", note)[1])
    unit = Decimal(10) ** floor(log10(row.error_ms / 2))
    assert error % unit == 0 and 0 <= float(error) - row.error_ms + 1e-9 < unit
    assert shown % unit == 0 and abs(float(shown) - row.self_ms) <= float(unit) / 2 + 1e-9
    assert shown.as_tuple().exponent == error.as_tuple().exponent == min(unit.adjusted(), 0)


def shown_scan(session, call):
    sql = f"SELECT self_ms::text, total_ms::text, note FROM {call} WHERE node LIKE '%%Seq Scan on bare%%'"
    ((self_ms, total_ms, note),) = session.run(sql)
    assert self_ms == total_ms
    return Decimal(self_ms), note


def test_a_profile_and_its_log_entry_show_the_known_digits(cluster, connect):
    db = connect()
    db.set({"pg_tsc_instr.log_min_duration": 10})
    log = LogTail(cluster)
    profile = profile_of(db, f"EXPLAIN ANALYZE {TIGHT}")
    scan = profile.one("Seq Scan on bare")
    assert_rounded(*shown_scan(db, "pg_tsc_profile()"), scan)
    self_ms, total_ms, note = re.search(r"([\d.]+) +([\d.]+) +12 +6000000 +Seq Scan on bare(.*)", log.text()).groups()
    assert self_ms == total_ms
    assert_rounded(Decimal(self_ms), note, scan)

    # What was measured keeps its microseconds.
    assert select(db, "pg_tsc_profile()")[0].total_ms == profile.top.total_ms


def test_the_history_shows_the_known_digits(reader, connect):
    connect().run(TIGHT)
    scan = History(reader).one("Seq Scan on bare")
    call = "pg_tsc_history((SELECT queryid FROM pg_tsc_top() WHERE query LIKE 'SELECT sum%%'))"
    assert_rounded(*shown_scan(reader, call), scan)
    (per_call,) = re.findall(r"([\d.]+)\sms\sper\scall", " ".join(row.note or "" for row in select(reader, call)))
    assert len(per_call.replace(".", "").strip("0")) <= 3
    assert float(per_call) == pytest.approx(History(reader).one("SELECT sum", "Plan").total_ms, rel=0.2)
