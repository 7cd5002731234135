"""The long form of the fault drills, for every script.

pytest tests/benchmarks/drills.py
"""

import os
import signal
import subprocess

import pytest
from support import faults
from support.cases import assert_same_run, every_script
from support.launch import Job, checkpoint, succeed

pytestmark = every_script


def test_twenty_kills(case, tmp_path):
    faults.random_kills(case, tmp_path, 20)


def test_two_nodes(case, tmp_path):
    faults.two_nodes(case, tmp_path)


def test_restart(case, tmp_path):
    faults.restart(case, tmp_path)


def test_a_disk_that_fills_up(case, tmp_path):
    (out := tmp_path / "run").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", out]).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        with Job(case.script, case.flags, tmp_path, 2) as job:
            job.wait_for_step(out, 26)
            for pid in job.pids():  # or a quick script would save again while the disk is being filled
                os.kill(pid, signal.SIGSTOP)
            with pytest.raises(OSError, match="No space"):
                (out / "ballast").write_bytes(bytes(17 << 20))
            for pid in job.pids():
                os.kill(pid, signal.SIGCONT)
            assert all(job.wait().codes) and "Traceback" not in job.stderr and "make room" in job.stderr, job.stderr
        assert checkpoint(out)["step"] == 25
        (out / "ballast").unlink()
        succeed(case.script, case.flags, tmp_path, processes=2)
        assert_same_run(out, case.unbroken)
    finally:
        subprocess.run(["umount", out], check=True)
