"""The episode store in Debian's PostgreSQL, which the test starts on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from toys import Echo, untimed

import drillyard
from drillyard import InputError
from drillyard.runs.folder import Run

PASSWORD = "planted-secret"


@pytest.fixture(scope="module")
def url():
    programs, user = max(Path("/usr/lib/postgresql").glob("*/bin")), "postgres" if os.geteuid() == 0 else None
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:

        def run(program, *arguments):
            subprocess.run([programs / program, "-D", "data", *arguments], cwd=folder, user=user, check=True)

        Path(folder, "password").write_text(PASSWORD)
        shutil.chown(folder, user or os.geteuid())
        run("initdb", "-U", "me", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--no-sync")
        run("pg_ctl", "-l", "log", "-o", f"-p {port} -h 127.0.0.1 -k {folder}", "start")
        yield f"postgresql+psycopg://me:{PASSWORD}@127.0.0.1:{port}/postgres"
        run("pg_ctl", "-m", "immediate", "stop")


class Odd(Echo):
    def reset(self, task):
        opening, self.kind = super().reset(task), "nul \0 and half \ud800"
        return opening

    def step(self, action):
        return replace(super().step(action), info={"text": "'); drop table episodes; -- \0 \ud800 é"})


def test_a_run_in_postgresql_equals_one_in_sqlite(url, quick, tmp_path):
    far = tmp_path / "far"
    drillyard.train(Odd, **quick, warm_start=1)
    drillyard.train(Odd, **quick | {"out": far, "steps": 2}, warm_start=1, store=url)
    drillyard.resume(far, 4, store=url)
    assert untimed(far) == untimed(quick["out"]) and not (far / "episodes.db").exists()
    assert Run(far).store(url).get("reward", 3) == Run(quick["out"]).store().get("reward", 3)
    filters = {"phase": "reward", "outcome": "solved", "step": "3-5"}
    assert drillyard.episodes(far, store=url, **filters) == drillyard.episodes(quick["out"], **filters)
    assert 'id="episodes"' in Path(drillyard.report(far, store=url)["page"]).read_text()
    assert not any(PASSWORD.encode() in file.read_bytes() for file in far.rglob("*") if file.is_file())
    with pytest.raises(InputError, match="needs --store"):
        drillyard.episodes(far)
