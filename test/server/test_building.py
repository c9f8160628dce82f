"""Building in another directory, and installing the packages that a build needs."""

import os
import shutil
import signal
import subprocess

import pytest

from harness import ROOT, sandbox


@pytest.mark.parametrize("how", ["relative", "as pg_buildext does"])
def test_build_in_another_directory(tmp_path, how):
    """The sandbox's copy of the sources has been built in, and its objects must not be taken for these."""
    source = sandbox() / "build"
    makefile = ["-f", os.path.relpath(source / "Makefile", tmp_path)]
    if how != "relative":
        makefile = ["-f", source / "Makefile", f"VPATH={source}"]
    compiler = [f"CC={os.environ['PGXS_CC']}"] if os.environ.get("PGXS_CC") else []
    settings = [f"PG_CONFIG={os.environ['PG_CONFIG']}", "CUSTOM_COPT=-O0 -g0", f"DESTDIR={tmp_path}/root", *compiler]
    subprocess.run(["make", "-s", "-j2", *makefile, *settings, "install"], cwd=tmp_path, check=True)

    installed = {path.name: path for path in (tmp_path / "root").rglob("*") if path.is_file()}
    scripts = {path.name for path in source.glob("sql/pg_tsc_instr--*.sql")}
    assert set(installed) == {"pg_tsc_instr.so", "pg_tsc_instr.control", *scripts}
    assert b"pg_finfo_pg_tsc_status" in installed["pg_tsc_instr.so"].read_bytes()


# Stands in for apt and a server's package, whose scripts run with apt's setting DPkg::Path.
APT_GET = """
[[ $* != *--simulate* ]] || { echo 'Inst postgresql-15 (15.0)'; exit; }
path=$MOCKS
for argument; do [[ $argument != DPkg::Path=* ]] || path=${argument#*=}; done
PATH=$path
pg_createcluster 15 main
invoke-rc.d postgresql start 15
deb-systemd-invoke start postgresql.service
invoke-rc.d cron start
deb-systemd-invoke start cron.service
[[ -z $KILL ]] || kill -KILL "$(<"$MOCKS/pid")"
"""


@pytest.fixture
def apt_install(tmp_path):
    """Runs the script on a mock system under tmp_path/root. Returns its status, and what was done to the system."""
    mocks = tmp_path / "mocks"
    for directory in (mocks, tmp_path / "root/usr/sbin", tmp_path / "root/etc/postgresql-common/createcluster.d"):
        directory.mkdir(parents=True)
    (mocks / "bash").symlink_to(shutil.which("bash"))
    recorder = 'echo "${0##*/} $*" >>"$MOCKS/done"'
    commands = {"apt-get": APT_GET, "apt-config": 'echo "$2=$MOCKS"', "pg_lsclusters": ""}
    commands |= dict.fromkeys(["pg_createcluster", "invoke-rc.d", "deb-systemd-invoke"], recorder)
    for name, body in commands.items():
        (mocks / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (mocks / name).chmod(0o755)

    def run(kill=""):
        env = {"PATH": f"{mocks}:{os.environ['PATH']}", "MOCKS": mocks, "KILL": kill}
        env |= dict.fromkeys(["DPKG_ROOT", "TMPDIR"], tmp_path / "root")
        launch = ["bash", "-c", 'echo $$ >"$MOCKS/pid" && exec "$0" postgresql-15', ROOT / "scripts/apt-install"]
        return subprocess.run(launch, env=env, timeout=60).returncode, (mocks / "done").read_text().splitlines()

    return run


def files_in(directory):
    return [path.name for path in directory.rglob("*") if path.is_file()]


@pytest.mark.parametrize("kill, status", [("", 0), ("yes", -signal.SIGKILL)])
def test_apt_install_starts_no_cluster_and_leaves_nothing(apt_install, tmp_path, kill, status):
    assert apt_install(kill) == (status, ["invoke-rc.d cron start", "deb-systemd-invoke start cron.service"])
    assert files_in(tmp_path / "root") == []


@pytest.mark.parametrize(
    "policy, left", [('case "$*" in *postgresql*) exit 101 ;; esac', []), ("exit 101", ["policy-rc.d"])]
)
def test_apt_install_removes_only_its_own_leftovers(apt_install, tmp_path, policy, left):
    (tmp_path / "root/usr/sbin/policy-rc.d").write_text(f"#!/bin/sh\n{policy}\n")
    (tmp_path / "root/etc/postgresql-common/createcluster.d/zz-pg_tsc_instr.conf").touch()
    apt_install()
    assert files_in(tmp_path / "root") == left
