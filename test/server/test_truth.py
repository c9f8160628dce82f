"""Estimates against times that the query measures for itself. Noise is in both, so these hold on a busy machine."""

import errno
import os
import re
from math import ceil, sqrt
from pathlib import Path
from statistics import mean

import pytest

from conftest import cluster_with_data
from harness import PARALLEL
from plans import estimate_notices, threads, wait_until, worker_pid
from profiles import Profile, bias_of_tight_loop, last_profile, profile_of, running_ms
from test_filters import call_numbers


def two_nodes(rows, inner, outer):
    """A scan on g and a Subquery Scan on s above it, each with a condition."""
    scan = f"SELECT g FROM generate_series(1, {rows}) g WHERE {inner} OFFSET 0"
    return f"SELECT count(*) FROM ({scan}) s WHERE {outer}"


def accounts(session):
    return session.run("SELECT meddler_spun_ms(0), meddler_spun_ms(1)")[0]


def test_short_sleeps_are_nearly_all_waits(hosted):
    """A machine that is busy elsewhere can keep the sampler from a whole statement, so one good batch is enough."""
    hosted.run("SET pg_tsc_instr.profile = 'all'")

    def share_of_waits():
        rows = [profile_of(hosted, "SELECT pg_sleep(0.001)").one("Result") for _ in range(200)]
        return sum((row.waits or {}).get("Timeout:PgSleep", 0) for row in rows) / sum(row.self_ms for row in rows)

    assert any(share_of_waits() > 0.9 for _ in range(10))


def test_short_sleeps_within_one_statement_are_nearly_all_waits(hosted):
    hosted.run("SET pg_tsc_instr.profile = 'all'")
    row = profile_of(hosted, "DO 'BEGIN FOR i IN 1..200 LOOP PERFORM pg_sleep(0.001); END LOOP; END'").one("Result")
    assert row.waits["Timeout:PgSleep"] > 0.9 * row.self_ms


@pytest.fixture(scope="module", params=["short slice", "no short slice"])
def one_cpu(request):
    fake = {"FILTER": ",".join(map(str, call_numbers(["sched_setattr"]))), "FILTER_ERRNO": errno.EPERM}
    preload = ["shared_preload_libraries = pg_tsc_instr"]
    name = request.param.replace(" ", "_")
    with cluster_with_data(name, *preload, fake=fake if request.param.startswith("no") else None) as cluster:
        with cluster.connect(options="-c pg_tsc_instr.mode=sampled") as session:
            wait_until(lambda: worker_pid(session))
            for task in (session.pid, *threads(worker_pid(session))):
                os.sched_setaffinity(task, {max(os.sched_getaffinity(0))})
            yield session


def queued_ms(session):
    """While other processes keep a backend from its CPU, nothing tells which of two calls it is in."""
    return int(Path(f"/proc/{session.pid}/schedstat").read_text().split()[1]) / 1e6


def test_hot_nodes_on_the_samplers_own_cpu(one_cpu):
    """One node spins for 0.8 ms, and then the other sleeps for 1.5. Uncorrected, the sleep gets 20 points too many."""

    def error_in_points():
        queued_before = queued_ms(one_cpu)
        sql = two_nodes(40000, "meddler_spin(8, 0, g)", "g % 100 <> 0 OR meddler_doze(1500, 1, g)")
        profile = profile_of(one_cpu, f"EXPLAIN ANALYZE {sql}")
        spun_ms, _ = accounts(one_cpu)
        scan = profile.one("Function Scan")
        assert scan.error_ms > 0
        return 100 * (abs(scan.self_ms - spun_ms) - (queued_ms(one_cpu) - queued_before)) / profile.top.total_ms

    assert any(error_in_points() < 6 for _ in range(5))


def test_waits_on_the_samplers_own_cpu(one_cpu):
    def error_in_points():
        queued_before = queued_ms(one_cpu)
        sql = "SELECT count(*) FROM generate_series(1, 400) g WHERE meddler_spin(800, 0, g) = meddler_doze(1500, 1, g)"
        scan = profile_of(one_cpu, f"EXPLAIN ANALYZE {sql}").one("Function Scan")
        _, slept_ms = accounts(one_cpu)
        excused_ms = queued_ms(one_cpu) - queued_before
        return 100 * (abs(scan.waits["Extension:Extension"] - slept_ms) - excused_ms) / scan.self_ms

    assert any(error_in_points() < 6 for _ in range(5))


@pytest.mark.parametrize("spin, label", [("meddler_spin", "Function Scan"), ("costly_spin", "costly_spin")])
def test_stated_error_covers_the_truth_and_is_no_wider_than_it_must_be(hosted, spin, label):
    """The row's time outside its spinning counts against the estimate, and is a small part of the error."""
    hosted.set({"pg_tsc_instr.mode": "sampled", "pg_tsc_instr.sample_interval": 2})
    sql = two_nodes(4000, f"{spin}(6, 0, g)", "meddler_spin(9, 1, g)")

    def batch():
        scores = []
        for _ in range(60):
            row = profile_of(hosted, f"EXPLAIN ANALYZE {sql}").one(label)
            truth_ms, _ = accounts(hosted)
            scores += [1.96 * (row.self_ms - truth_ms) / row.error_ms] if row.error_ms else []
        return scores

    def is_fair(scores):
        covered = mean(abs(score) <= 1.96 for score in scores)
        return len(scores) > 40 and covered >= 0.88 and 0.6 < sqrt(mean(score**2 for score in scores)) < 1.3

    assert any(is_fair(batch()) for _ in range(4))


@pytest.mark.parametrize("is_parallel", [False, True])
def test_notice_and_profile_state_the_same_error(hosted, is_parallel):
    hosted.set({"pg_tsc_instr.mode": "sampled"} | (PARALLEL if is_parallel else {}))
    hosted.run("EXPLAIN ANALYZE SELECT count(*) FROM big")
    (notice,) = estimate_notices(hosted)
    stated, rows = int(re.search(r"off by (\d+) points", notice)[1]), Profile(hosted).rows
    nodes = [row for row in rows if row.kind == "node"]
    nodes_ms, all_ms = (sum(row.self_ms for row in part) for part in (nodes, rows))

    def added_bias(row, query_ms, profiled):
        """Only a profile can leave waits out of the bias, and it takes the whole statement for the loop."""
        in_profile = bias_of_tight_loop(running_ms(row), sum(map(running_ms, profiled)))
        return bias_of_tight_loop(row.self_ms, query_ms) - in_profile if row.error_ms else 0

    # The query's time is that of its nodes and some of the rest, such as waiting for workers to exit.
    least = 100 * max(row.error_ms + min(added_bias(row, nodes_ms, rows), 0) for row in nodes) / all_ms
    most = 100 * max(row.error_ms + added_bias(row, all_ms, nodes) for row in nodes) / nodes_ms
    assert min(ceil(least) - 1, 100) <= stated <= ceil(most) + 1 and most > 1


def test_hot_inner_statements_share_their_time_truly(hosted):
    hosted.run(
        """CREATE FUNCTION pg_temp.both() RETURNS void LANGUAGE plpgsql AS $$ BEGIN FOR i IN 1..8000 LOOP
            PERFORM meddler_spin(10, 0, i) AS short; PERFORM meddler_spin(30, 1, i) AS long;
        END LOOP; END $$ SET plan_cache_mode = force_generic_plan"""
    )
    hosted.set_mode("sampled")
    hosted.run("EXPLAIN ANALYZE SELECT pg_temp.both()")
    profile = last_profile(hosted)
    for statement, truth_ms in zip(profile.all("SELECT meddler_spin"), accounts(hosted)):
        result = next(row for row in profile.children(statement) if row.kind == "node")
        assert (statement.loops, result.loops, result.rows) == (8000, 8000, 8000) and result.error_ms > 0
        assert truth_ms - 2.5 * result.error_ms < result.self_ms < 1.3 * truth_ms + 2.5 * result.error_ms
