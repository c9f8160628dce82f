"""The removal steps of docs/loading.md, run as they are printed."""

import os
import re
import subprocess

from harness import ROOT, Cluster


def test_removal_steps_find_everything():
    steps = (ROOT / "docs/loading.md").read_text().split("## Removing it")[1]
    settings, databases, _, connections = re.findall(r"```\w+\n(.*?)```", steps, re.S)
    odd = "odd 'name' port=1"

    with Cluster("removal", ["pg_tsc_instr.mode = system"]) as cluster, cluster.connect() as admin:

        def output(command):
            env = os.environ | {"PGHOST": str(cluster.data)}
            return sorted(subprocess.check_output(command, env=env, text=True).splitlines())

        for name in ("shop", odd):
            admin.run(f'CREATE DATABASE "{name}"')
        admin.run("CREATE ROLE app LOGIN; ALTER ROLE app SET pg_tsc_instr.mode = system")
        admin.run("ALTER DATABASE shop SET session_preload_libraries = pg_tsc_instr")
        with cluster.connect(dbname=odd) as creator, cluster.connect(dbname="shop", user="app") as app:
            creator.run("CREATE EXTENSION pg_tsc_instr")
            creator.run("CREATE FUNCTION f() RETURNS int LANGUAGE sql SET pg_tsc_instr.mode = off AS 'SELECT 1'")

            assert output(["psql", "-XAtc", settings.split(";")[0]]) == [
                "(all)|app|pg_tsc_instr.mode=system",
                "shop|(all)|session_preload_libraries=pg_tsc_instr",
            ]
            assert ("pg_tsc_instr.mode", "system") in [row[1:] for row in admin.run(settings.split(";")[1])]
            assert output(["sh", "-c", databases]) == [f"{odd}: extension", f"{odd}: f()"]
            holders = {row[:3] for row in admin.run(connections) if row[1] != "shop" or row[2] == "app"}
            assert holders == {(creator.pid, odd, "postgres"), (app.pid, "shop", "app")}
