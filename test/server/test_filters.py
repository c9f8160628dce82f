"""Servers under a system-call filter, which may kill for a call and so restart the whole server."""

import ctypes
import errno
import os
import re
import shutil
import subprocess

import psycopg2
import pytest

from harness import PARALLEL, Cluster


def call_numbers(names):
    try:
        resolve = ctypes.CDLL("libseccomp.so.2").seccomp_syscall_resolve_name
    except OSError:
        pytest.skip("needs libseccomp")
    return {number for name in names if (number := resolve(name.encode())) >= 0}


def systemd_group(group):
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze")
    listing = subprocess.check_output(["systemd-analyze", "syscall-filter", group], text=True)
    names = re.findall(r"^ +(@?[\w-]+)$", listing, re.M)
    return {call for name in names for call in (systemd_group(name) if name.startswith("@") else [name])}


def filtered(name, numbers, *settings, **fake):
    fake["FILTER"] = ",".join(map(str, numbers))
    return Cluster(name, ["shared_preload_libraries = pg_tsc_instr", *settings], fake)


@pytest.mark.parametrize("name, fake", [("killing", {}), ("failing", {"FILTER_ERRNO": errno.EPERM})])
def test_forbidden_affinity_is_refused(name, fake):
    with filtered(name, call_numbers(["sched_setaffinity"]), **fake) as cluster, cluster.connect() as session:
        session.run("CREATE EXTENSION pg_tsc_instr")
        with pytest.raises(psycopg2.errors.FeatureNotSupported, match="sched_setaffinity.*filter forbids it"):
            session.run("SELECT pg_tsc_check_cpus()")
        assert session.value("SELECT pg_backend_pid()") == session.pid


def test_other_filters_are_no_obstacle():
    with filtered("lenient", call_numbers(["reboot"])) as cluster, cluster.connect() as session:
        session.run("CREATE EXTENSION pg_tsc_instr")
        assert session.value("SELECT loop_ns FROM pg_tsc_clocks(0.001) WHERE clock = 'syscall'") > 0
        if session.status()["frequency_hz"]:
            assert session.value("SELECT count(*) FROM pg_tsc_check_cpus()") == len(os.sched_getaffinity(session.pid))


def test_forbidden_clock_call_is_refused(db):
    costs = dict(db.run("SELECT clock, p50_ns FROM pg_tsc_clocks(0.01)"))
    if costs["system"] > 0.7 * costs["syscall"]:
        pytest.skip("the server itself may need this call here")
    with filtered("no_clock_call", call_numbers(["clock_gettime"])) as cluster, cluster.connect() as session:
        session.run("CREATE EXTENSION pg_tsc_instr")
        assert session.value("SELECT verdict FROM pg_tsc_clocks(0.001) WHERE clock = 'syscall'") == "filtered"
        with pytest.raises(psycopg2.errors.FeatureNotSupported, match="filter forbids it"):
            session.run("SELECT pg_tsc_samples('syscall', 1)")


def test_everything_else_works_in_a_hardened_unit():
    """The filter is SystemCallFilter=@system-service, and then ~@privileged @resources."""
    allowed = systemd_group("@system-service") - systemd_group("@privileged") - systemd_group("@resources")
    killed = call_numbers(systemd_group("@known")) - call_numbers(allowed)
    with filtered("hardened", killed, HPET_ERRNO=errno.ENOENT) as cluster, cluster.connect() as session:
        session.run("CREATE EXTENSION pg_tsc_instr; CREATE TABLE t AS SELECT generate_series(1, 300000)")
        session.run("SELECT pg_tsc_clocks(0.001), pg_test_timing(0.001), pg_tsc_samples('syscall', 1)")
        session.run("SELECT pg_tsc_compare('SELECT count(*) FROM t', 1)")
        with pytest.raises(psycopg2.errors.FeatureNotSupported, match="filter"):
            session.run("SELECT pg_tsc_check_cpus()")
        session.set_mode("sampled")
        for settings in (PARALLEL, {"max_parallel_workers_per_gather": 0}):
            session.set(settings)
            session.explain("SELECT count(*) FROM t")
        assert int(session.status()["last_query_samples"]) > 0
        assert "terminated by signal" not in cluster.log()
