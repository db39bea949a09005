"""A missing, outdated, crashed or hung simulator. Shell scripts replace TORCS, so these always run."""

import gc
import os
import signal
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from feint.agents.environments.torcs import ENV_ID, TorcsEnv, process
from feint.agents.environments.torcs.process import ChildProcess, SimulatorError
from feint.agents.environments.torcs.simulator import PROTOCOL_VERSION
from feint.cli.main import main
from feint.core.errors import FeintError
from feint.demo.agent import POLICY

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="TORCS runs on Linux only")

HANG = "exec sleep 600"


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.fixture
def install_simulator(tmp_path, monkeypatch):
    """Installs a fake simulator that sends the handshake, reads a request and runs shell commands."""

    def install_script(commands, protocol=PROTOCOL_VERSION):
        (tmp_path / "races").mkdir()
        (tmp_path / "races" / "g-track-1.xml").touch()
        (tmp_path / "greeting").write_bytes(struct.pack("5f", protocol, 2000, 1, 0.01, 1000))
        (tmp_path / "nan").write_bytes(struct.pack("29f", *[float("nan")] * 29))
        script = f'#!/bin/sh\ncd "{tmp_path}"\necho $$ >pid\ncat greeting\nhead -c 24 >request\n{commands}\n'
        (tmp_path / "run").write_text(script)
        (tmp_path / "run").chmod(0o755)
        return lambda: is_running(int((tmp_path / "pid").read_text()))

    monkeypatch.setenv("FEINT_TORCS", str(tmp_path))
    return install_script


def test_missing_module_error_names_build_command(install_simulator, tmp_path, capsys):
    assert main(["agent", str(POLICY), ENV_ID, "--eps", "0.1", "--out", str(tmp_path / "out")]) == 1
    assert "run `torcs/build`" in capsys.readouterr().err


def test_outdated_module_and_unknown_track_are_rejected(install_simulator):
    is_simulator_running = install_simulator(HANG, protocol=PROTOCOL_VERSION + 1)
    with pytest.raises(FeintError, match=r"another version.*torcs/build"):
        TorcsEnv()
    assert not is_simulator_running()
    with pytest.raises(FeintError, match="choose one of g-track-1"):
        TorcsEnv("../run")


@pytest.mark.parametrize(
    ("commands", "message"),
    [
        ("echo no such car >&2; exit 3", "exited with status 3.*last output: no such car"),
        ("kill -KILL $$", r"died \(Killed\)"),
        (HANG, "did not respond within 0.5 s"),
        (f"{HANG} >&-", "closed its pipes"),
        (f"cat nan; {HANG}", "simulation diverged"),
    ],
)
def test_simulator_failure_is_reported_and_kills_process(install_simulator, commands, message):
    is_simulator_running = install_simulator(commands)
    env = TorcsEnv()
    env.simulator.process.timeout = 0.5
    with pytest.raises(SimulatorError, match=message):
        env.reset(seed=0)
    assert not is_simulator_running()


def test_garbage_collected_process_exits_without_leaking_descriptors():
    gc.collect()
    before = set(Path("/proc/self/fd").iterdir())
    pid = ChildProcess(["cat"], 10).pid
    assert not is_running(pid)
    assert set(Path("/proc/self/fd").iterdir()) <= before


def test_process_outlives_its_starting_thread():
    with ThreadPoolExecutor() as threads:
        echo = threads.submit(ChildProcess, ["cat"], 10).result()
    assert echo.send_request(b"still here") == b"still here"
    echo.close()


def test_hung_process_dies_when_parent_is_killed():
    script = (
        f"import time; from {process.__name__} import ChildProcess\n"
        "hung = ChildProcess(['sh', '-c', 'trap \"\" HUP TERM IO; echo; exec sleep 600'], 10)\n"
        "hung.send_request(b''); print(hung.pid, flush=True); time.sleep(600)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as python:
        try:
            pid = int(python.stdout.readline())
            assert is_running(pid)
        finally:
            python.kill()
    deadline = time.monotonic() + 5
    while is_running(pid):
        if time.monotonic() > deadline:
            os.kill(pid, signal.SIGKILL)
            pytest.fail("the child outlived Python")
        time.sleep(0.01)
