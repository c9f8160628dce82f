"""Running the shop of test/orm, directly or through PgBouncer. scripts/with-orms provides the tools."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from harness import ROOT, as_server_user
from histories import history_server
from plans import wait_until

needs_orms = pytest.mark.skipif("ORM_PYTHON" not in os.environ, reason="needs scripts/with-orms")

# The driver's arguments for each version of the shop.
SHOPS = {
    "django": ["django"],
    "django_server_side_binding": ["django", "--server-side-binding"],
    "sqlalchemy": ["sqlalchemy"],
}

# There is no listen_addr, so it listens only on its socket. It sends no queries of its own to check a connection.
PGBOUNCER_INI = """
[databases]
postgres = host={server} port={port} user=postgres

[pgbouncer]
unix_socket_dir = {directory}
unix_socket_mode = 0700
listen_port = {port}
pidfile = {directory}/pid
logfile = {directory}/log
auth_type = any
pool_mode = transaction
default_pool_size = 2
server_round_robin = 1
server_check_query =
"""


@contextmanager
def shop_server(name, *settings, fake=None):
    with history_server(name, "timezone = UTC", *settings, fake=fake) as cluster:
        with cluster.connect() as session:
            session.run((ROOT / "test/orm/schema.sql").read_text())
            session.run("VACUUM ANALYZE")
        yield cluster


@contextmanager
def pgbouncer(cluster):
    """Yields the directory of its socket and its log. Its pool has fewer sessions than the driver has clients."""
    directory, port = cluster.data / "pool", os.environ["PGPORT"]
    subprocess.run(as_server_user(["mkdir", "-p", str(directory)]), check=True)
    for name in ("log", "pid"):
        (directory / name).unlink(missing_ok=True)
    (directory / "ini").write_text(PGBOUNCER_INI.format(server=cluster.data, directory=directory, port=port))
    (directory / "ini").chmod(0o644)
    with subprocess.Popen(as_server_user([os.environ["ORM_PGBOUNCER"], "--quiet", str(directory / "ini")])) as process:
        wait_until(lambda: process.poll() is not None or (directory / f".s.PGSQL.{port}").exists() and pid(directory))
        assert process.poll() is None, "PgBouncer did not start"
        try:
            yield directory
        finally:
            os.kill(pid(directory), signal.SIGTERM)


def pid(directory):
    """Returns PgBouncer's pid, or 0 if it has not written that yet."""
    path = directory / "pid"
    return int(path.exists() and path.read_text() or 0)


def drive(shop, host, *arguments):
    """Runs test/orm/driver.py to its end, and returns its counts."""
    command = [os.environ["ORM_PYTHON"], "-B", ROOT / "test/orm/driver.py", *SHOPS[shop], host, *arguments]
    sent = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return SimpleNamespace(**{**sent, "queries": [SimpleNamespace(**query) for query in sent["queries"]]})
