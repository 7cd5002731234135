"""Runs a script in real processes, and leaves none behind.

Importing torch takes most of a tiny run's time, so ranks are normally forked from a server that has imported it and
are given torchrun's environment. With `torchrun=True` the real launcher starts them.
"""

import contextlib
import json
import multiprocessing
import os
import runpy
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
TIMEOUT = 300
AT_ONCE = "import common; common.QUIET_SECONDS = 0\n"  # a prelude by which all progress is shown
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["torch", "torchvision", "torch._dynamo", "torch.utils.tensorboard", "pytest"])


def _be_a_rank(command, cwd, environment, logs, prelude):
    os.setsid()
    os.chdir(cwd)
    os.environ.update(environment)
    for number, file in enumerate(logs, 1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_APPEND), number)
    multiprocessing.set_start_method("fork", force=True)
    sys.argv = command
    sys.path[:] = [os.path.dirname(command[0]), *(entry for entry in sys.path if Path(entry) != ROOT)]
    exec(prelude, {})
    runpy.run_path(command[0], run_name="__main__")


def free_port():
    """One below those that Linux hands out, which another test's gloo could take before the job listens on it."""
    while True:
        port = 10_000 + secrets.randbelow(19_000)
        with socket.socket() as listener, contextlib.suppress(OSError):
            listener.bind(("127.0.0.1", port))
            return port


class Job:
    """A running script, as a context manager. `prelude` is code that each rank runs first, to inject a fault.

    `torchrun` may be a string of further options for the launcher.
    """

    def __init__(self, script, flags, cwd, processes=1, torchrun=False, prelude=""):
        command = [str(ROOT / script), *shlex.split(flags)]
        self.scratch, self.tag = tempfile.TemporaryDirectory(), uuid.uuid4().hex
        self.logs = [Path(self.scratch.name, name) for name in ("stdout", "stderr")]
        self.launcher, self.ranks = None, []
        with open(self.logs[0], "a") as stdout, open(self.logs[1], "a") as stderr:
            if torchrun:
                launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={processes}"]
                launcher += ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
                launcher += [] if torchrun is True else torchrun.split()
                environment = os.environ | {"PLAINTRAIN_TEST_JOB": self.tag}
                self.launcher = subprocess.Popen(
                    launcher + command, cwd=cwd, env=environment, stdout=stdout, stderr=stderr
                )
                return
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": processes}
        for rank in range(processes):
            own = group | {"RANK": rank, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": processes} if processes > 1 else {}
            environment = {name: str(value) for name, value in own.items()}
            self.ranks.append(SERVER.Process(target=_be_a_rank, args=(command, cwd, environment, self.logs, prelude)))
            self.ranks[-1].start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.signal_all(signal.SIGKILL)
        self.scratch.cleanup()

    def pids(self):
        """The job's living processes: launcher, ranks and loader workers, orphans included."""
        leaders, found = {rank.pid for rank in self.ranks}, []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                state, _, _, session = (folder / "stat").read_text().rpartition(")")[2].split()[:4]
                tagged = self.launcher and self.tag.encode() in (folder / "environ").read_bytes()
                if state != "Z" and (tagged or leaders & {int(session), int(folder.name)}):
                    found.append(int(folder.name))
        return found

    def signal_all(self, number):
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            running = self.launcher.poll() is None if self.launcher else any(r.is_alive() for r in self.ranks)
            assert condition() or (running and time.monotonic() < deadline), "".join(map(Path.read_text, self.logs))
            time.sleep(0.005)

    def wait_for_step(self, out, step):
        self.wait_until(lambda: any(row["step"] >= step for row in rows(out)[-1:]))

    def wait(self):
        """Wait until every process has ended by itself. `codes` then has the exit codes of the launcher or ranks."""
        deadline = time.monotonic() + TIMEOUT
        while self.pids():
            assert time.monotonic() < deadline, "still running:\n" + "".join(map(Path.read_text, self.logs))
            time.sleep(0.05)
        for rank in self.ranks:
            rank.join()
        self.codes = [self.launcher.wait()] if self.launcher else [rank.exitcode for rank in self.ranks]
        self.stdout, self.stderr = (log.read_text() for log in self.logs)
        return self

    def json_lines(self):
        return [json.loads(line) for line in self.stdout.splitlines() if line.startswith("{")]


def succeed(script, flags, cwd, **options):
    with Job(script, flags, cwd, **options) as job:
        assert not any(job.wait().codes), job.stdout + job.stderr
        assert "Warning" not in job.stderr, job.stderr
        return job


def refuse(script, flags, cwd, *words, **options):
    """Every process must fail without a traceback, and one line of the errors must have all the words."""
    with Job(script, flags, cwd, **options) as job:
        assert all(job.wait().codes), job.stdout + job.stderr
        assert "Traceback" not in job.stderr, job.stderr
        errors = [line for line in job.stderr.splitlines() if "error:" in line]
        assert any(all(word in line for word in words) for line in errors), job.stderr
        return job


def rows(out, split=None):
    """The whole lines of a run's metrics.jsonl."""
    file = Path(out, "metrics.jsonl")
    found = map(json.loads, file.read_text().split("\n")[:-1]) if file.exists() else []
    return [row for row in found if split in (None, row["split"])]


def checkpoint(out, name="last.pt"):
    return torch.load(Path(out, name))


def assert_same_weights(out, other, tolerance=0, name="last.pt"):
    weights, expected = (checkpoint(folder, name)["model"] for folder in (out, other))
    torch.testing.assert_close(weights, expected, rtol=tolerance, atol=tolerance)
