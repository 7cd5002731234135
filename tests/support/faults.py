"""Drills for bad days. test_faults.py runs them briefly, and benchmarks/drills.py at length for every script."""

import contextlib
import os
import random
import signal
import time
from pathlib import Path

from support.cases import assert_same_run, stopped_at
from support.launch import ROOT, Job, checkpoint, free_port, rows, succeed


def random_kills(case, folder, kills):
    """kill -9 of one rank or of both, at random moments of a run that spends most of its time saving."""
    flags, out, draw = f"{case.flags} --save-every 1", folder / "run", random.Random(0)
    for _ in range(kills):
        before = checkpoint(out)["step"] if (out / "last.pt").exists() else 0
        with Job(case.script, flags, folder, 2) as job:
            job.wait_for_step(out, before + 2)
            time.sleep(draw.uniform(0, 0.05))
            for rank in draw.choice([job.ranks, job.ranks[:1], job.ranks[1:]]):
                rank.kill()
            assert all(job.wait().codes)
        assert checkpoint(out)["step"] >= rows(out)[-1]["step"] - 1 >= before
    succeed(case.script, flags, folder, processes=2)
    assert_same_run(out, case.unbroken)


@contextlib.contextmanager
def two_agents(case, folder):
    options = f"--nnodes=2 --master_port={free_port()} --node_rank="
    with (
        Job(case.script, case.flags, folder, torchrun=f"{options}0") as first,
        Job(case.script, case.flags, folder, torchrun=f"{options}1") as second,
    ):
        yield first, second


def two_nodes(case, folder):
    """Two torchrun agents on loopback, of which the second is pre-empted."""
    with two_agents(case, folder) as (first, second):
        first.wait_for_step(folder / "run", 7)
        second.launcher.terminate()
        first.wait(), second.wait()
    stopped_at(folder / "run")
    with two_agents(case, folder) as agents:
        assert [agent.wait().codes for agent in agents] == [[0], [0]]
    assert_same_run(folder / "run", case.unbroken)


def restart(case, folder):
    with Job(case.script, case.flags, folder, 2, torchrun="--max-restarts=1") as job:
        job.wait_for_step(folder / "run", 30)
        victim = next(pid for pid in job.pids() if b"\0RANK=1\0" in Path(f"/proc/{pid}/environ").read_bytes())
        os.kill(victim, signal.SIGKILL)
        assert job.wait().codes == [0] and "resuming at step" in job.stdout
    assert_same_run(folder / "run", case.unbroken)


def odd_flags(case, folder, trials):
    """Returns how many of the random settings trained; the others must have been refused in one line."""
    job = succeed(ROOT / "tests" / "support" / "odd_flags.py", f"{case.script} {trials} {case.flags}", folder)
    (result,) = job.json_lines()
    assert not result["failures"], "\n".join(result["failures"])
    return result["trained"]
