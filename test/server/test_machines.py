"""What a session does on machines where the counter is missing, doubted or out of step."""

import errno
import mmap
import os
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg2
import pytest

from harness import PARALLEL, Cluster, fake_clocksource, find
from plans import assert_slept, warnings

SLEEP = "SELECT pg_sleep(0.02)"


@pytest.mark.parametrize(
    "name, mode, clock, reason",
    [
        ("good", "auto", "tsc", "keeps time by it"),
        ("good", "tsc_ordered", "tsc_ordered", "keeps time by it"),
        ("no_counter", "auto", "system", "no supported cycle counter"),
        ("no_counter", "tsc", "system", "no supported cycle counter"),
        ("hidden_invariant", "auto", "tsc", "keeps time by the cycle counter"),
        ("not_invariant", "auto", "system", "constant rate"),
        ("not_invariant", "tsc", "tsc", "although"),
        ("no_rdtscp", "auto", "tsc", "keeps time by it"),
        ("no_rdtscp", "tsc_ordered", "system", "no rdtscp"),
        ("dropped", "auto", "system", "dropped"),
        ("dropped", "tsc", "tsc", "although"),
        ("unreadable", "auto", "system", "could not be read"),
        ("unsteady", "tsc", "system", "no steady rate"),
        ("lying", "auto", "tsc", "keeps time by it"),
    ],
)
def test_choice_of_clock(machine, name, mode, clock, reason):
    session = machine(name, f"-c pg_tsc_instr.mode={mode}")
    plan = session.explain(SLEEP)
    assert (
        20 <= plan["Plan"]["Actual Total Time"] * 1.001 and plan["Plan"]["Actual Total Time"] <= plan["Execution Time"]
    )
    status = session.status()
    assert (status["mode"], status["clock"], status["last_query_mode"]) == (mode, clock, clock)
    assert reason in status["reason"]
    assert warnings(session) == []


@pytest.mark.parametrize("name, source", [("good", "CPUID 0x40000010"), ("lying", "measured")])
def test_claimed_frequency_must_be_confirmed(machine, name, source):
    status = machine(name).status()
    assert status["frequency_source"].startswith(source)
    assert int(status["frequency_hz"]) == pytest.approx(3e9, rel=0.02)


@pytest.mark.parametrize("name", ["hidden_invariant", "not_invariant"])
def test_set_needs_no_invariant_bit(machine, name):
    session = machine(name)
    session.run("SET pg_tsc_instr.mode = tsc")
    assert session.status()["clock"] == "tsc"


@pytest.mark.parametrize("name, mode", [("no_counter", "tsc"), ("no_counter", "rdtsc"), ("no_rdtscp", "tsc_ordered")])
def test_only_an_interactive_set_fails(machine, name, mode):
    session = machine(name)
    with pytest.raises(psycopg2.errors.InvalidParameterValue, match="not available, because"):
        session.run(f"SET pg_tsc_instr.mode = {mode}")

    session.run(f"BEGIN; ALTER DATABASE scripted SET pg_tsc_instr.mode = {mode}")
    session.run(f"ALTER ROLE postgres SET pg_tsc_instr.mode = {mode}")
    session.run(f"CREATE FUNCTION f() RETURNS int LANGUAGE sql SET pg_tsc_instr.mode = {mode} AS 'SELECT 1'")
    assert session.value("SELECT f()") == 1
    session.set_mode(mode)
    session.set(PARALLEL)
    assert find(session.explain("SELECT count(*) FROM facts"), "Gather")["Workers Launched"] > 0


def test_set_never_calibrates(machine):
    session = machine("unsteady")
    session.run("SET pg_tsc_instr.mode = tsc")
    assert session.value("SELECT scripted_reads()") == 0


def test_worker_whose_calibration_fails(machine):
    session = machine("unsteady_workers", "-c pg_tsc_instr.mode=tsc")
    session.set(PARALLEL | {"parallel_leader_participation": "off"})
    plan = session.explain("SELECT count(*) FROM facts WHERE id <> 5 OR pg_sleep(0.05) IS NULL")
    assert_slept(find(plan, "facts"), 50)
    assert find(plan, "facts")["Actual Total Time"] <= plan["Execution Time"]
    assert warnings(session) == []


def test_functions_without_a_counter(machine):
    session = machine("no_counter")
    for call in ("pg_tsc_cycles()", "pg_tsc_cycles_to_seconds(1)", "pg_test_timing(1, 'tsc')", "pg_tsc_check_cpus()"):
        with pytest.raises(psycopg2.errors.FeatureNotSupported, match="no supported cycle counter"):
            session.run(f"SELECT {call}")
    assert session.run("SELECT loop_ns, verdict FROM pg_tsc_clocks(0.001) LIMIT 1") == [(None, "no counter")]
    unavailable = session.run("SELECT mode FROM pg_tsc_compare('SELECT 1', 1) WHERE median_ms IS NULL")
    assert unavailable == [("tsc_ordered",), ("tsc",)]


def test_backward_steps_are_shown(machine):
    session = machine()
    session.run("SELECT pg_tsc_status(), pg_sleep(0.05), scripted_stutter(4000)")
    rows = session.run("SELECT below_ns, count FROM pg_test_timing(0.01, 'tsc')")
    assert rows[0][0] == 0 and rows[0][1] > 0 and rows[1][0] > 0
    assert "stepped backwards" in warnings(session)[0]

    # Counting afresh keeps the bad read away from the checks before each loop.
    session.run("SELECT scripted_stutter(4000)")
    assert session.value("SELECT verdict FROM pg_tsc_clocks(1e-9) LIMIT 1") == "backwards"
    session.run("SELECT scripted_stutter(4000)")
    assert session.value("SELECT min(ns) FROM pg_tsc_samples('tsc', 9000)") < 0


@pytest.mark.parametrize("seconds, verdict", [(0.5, "out of step: ahead"), (-0.5, "out of step: behind")])
def test_offset_between_cpus_is_found(machine, seconds, verdict):
    session = machine()
    cpus = sorted(os.sched_getaffinity(session.pid))
    if len(cpus) < 2:
        pytest.skip("needs two CPUs")
    session.status()
    session.run("SELECT scripted_cpu_offset(%s, %s)", cpus[1], seconds)
    rows = session.run("SELECT * FROM pg_tsc_check_cpus()")
    _, offset_ns, uncertainty_ns, backward_steps, found = rows[1]
    assert abs(offset_ns - seconds * 1e9) <= uncertainty_ns + 0.02 * 0.5e9
    assert backward_steps > 0 and found == verdict
    assert [row[4] for row in rows].count("in step") == len(cpus) - 1
    assert sorted(os.sched_getaffinity(session.pid)) == cpus


def test_hpet_in_a_file(machine, cluster):
    """The scripted library's device is "hpet" in the data directory."""
    session = machine()
    device = cluster.data / "hpet"

    def row():
        return session.run("SELECT loop_ns IS NOT NULL, verdict FROM pg_tsc_clocks(0.001) WHERE clock = 'hpet'")[0]

    assert row() == (False, "no device")
    device.write_bytes(struct.pack("II", 0, 100000000).ljust(1024, b"\0"))
    with device.open("r+b") as file, mmap.mmap(file.fileno(), 0) as block, memoryview(block).cast("I") as registers:
        device.chmod(0)
        assert row() == (False, "no access")
        device.chmod(0o644)
        assert row()[0]

        # The counter has 32 bits, and wraps halfway through these steps.
        registers[0xF0 // 4] = 4088 << 20
        with ThreadPoolExecutor() as pool:
            histogram = pool.submit(session.run, "SELECT below_ns FROM pg_test_timing(1, 'hpet') WHERE count > 0")
            for step in range(4088, 4104):
                registers[0xF0 // 4] = (step << 20) % 2**32
                time.sleep(0.06)
        buckets = [below_ns for below_ns, in histogram.result()]
        assert buckets[0] == 1 and buckets[-1] >= 100 << 20
        assert session.value("SELECT count(*) FROM pg_tsc_samples('hpet', 10)") == 10
    device.unlink()
    assert "/hpet" not in session.value("SELECT pg_read_file('/proc/self/maps')")


@pytest.mark.parametrize("error, verdict, detail", [("EBUSY", "busy", "in use"), ("EMFILE", "no open", "be opened")])
def test_hpet_that_does_not_open(error, verdict, detail):
    with Cluster(error.lower(), fake={"HPET_ERRNO": getattr(errno, error)}) as cluster, cluster.connect() as session:
        session.run("CREATE EXTENSION pg_tsc_instr")
        assert session.value("SELECT verdict FROM pg_tsc_clocks(0.001) WHERE clock = 'hpet'") == verdict
        with pytest.raises(psycopg2.errors.FeatureNotSupported, match=detail):
            session.run("SELECT pg_test_timing(0.001, 'hpet')")


def test_advice_on_a_slow_clock():
    fake = {"SLOW_CLOCK": 1, "CLOCKSOURCE": fake_clocksource("acpi_pm", "tsc acpi_pm")}
    with Cluster("slow", ["shared_preload_libraries = pg_tsc_instr"], fake) as cluster, cluster.connect() as session:
        session.run("CREATE EXTENSION pg_tsc_instr")
        status = session.status()
        assert (status["clock"], status["kernel_clocksource"]) == ("system", "acpi_pm")
        if float(status["read_ns"]) < 120:
            pytest.skip("system calls are fast here")
        assert "name=tsc" in status["advice"] and "SET" not in status["advice"]
        session.set_mode("system")
        session.run(session.status()["advice"])
        assert session.status()["mode"] == "auto"

        # With reads this dear, a node is hot long before its thousandth call.
        session.set_mode("sampled")
        session.explain("SELECT pg_sleep(0.0001) FROM generate_series(1, 400)")
        assert int(session.status()["last_query_samples"]) > 0


def test_no_advice_when_all_is_well():
    with Cluster("well", ["shared_preload_libraries = pg_tsc_instr"]) as cluster, cluster.connect() as session:
        session.run("CREATE EXTENSION pg_tsc_instr; SET pg_tsc_instr.mode = system")
        status = session.status()
        if float(status["read_ns"]) >= 100:
            pytest.skip("this machine's clock is slow")
        assert status["advice"] is None
