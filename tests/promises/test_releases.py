"""The two promises to users: programs and forks written against a release keep working, and so do its runs."""

import importlib
import inspect
import io
import runpy
import shutil
import signal
import subprocess
import tarfile
from unittest import mock

import pytest
import torch
from support.cases import STEPS, assert_same_run, stopped_at
from support.launch import ROOT, Job, checkpoint, refuse, rows, succeed

RELEASES = ["e577660"]
SCRIPTS = [f"{file.stem}.py" for file in sorted((ROOT / "tests" / "formats").glob("*/*.pt"))]


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    """A folder with the files of a release."""
    archive = subprocess.run(["git", "archive", request.param], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy has no git history with commit {request.param}")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    return folder


def assert_takes_the_same_calls(old, new, name):
    before, after = (list(inspect.signature(function).parameters.values()) for function in (old, new))
    for was, now in zip(before, after, strict=False):
        if was.kind is was.VAR_KEYWORD:
            assert after[-1].kind is was.kind, name
        else:
            assert (now.name, now.kind) == (was.name, was.kind), name
            assert was.default is was.empty or now.default is not now.empty, name
    added = [now for now in after if now.name not in {was.name for was in before}]
    assert len(after) == len(before) + len(added), name
    assert all(now.default is not now.empty for now in added), name


@pytest.mark.parametrize("file", ["common.py", *SCRIPTS])
def test_every_name_and_parameter_remains(file, release):
    today = importlib.import_module(file.removesuffix(".py"))
    released = runpy.run_path(str(release / file), run_name="released")
    own = {name: old for name, old in released.items() if getattr(old, "__module__", None) == "released"}
    assert len(own) > 10
    assert all(hasattr(today, name) for name in released if name.isupper() and name != "F")
    for name, old in own.items():
        if name.startswith("_"):
            continue
        new = getattr(today, name)
        if inspect.isclass(old) and issubclass(old, Exception):  # which has no signature to compare
            assert issubclass(new, old.__bases__), name
        else:
            assert_takes_the_same_calls(old, new, name)
        for member, value in vars(old).items() if inspect.isclass(old) else ():
            if not member.startswith("_"):
                assert hasattr(new, member), f"{name}.{member}"
                if inspect.isfunction(value):
                    assert_takes_the_same_calls(value, getattr(new, member), f"{name}.{member}")


@pytest.mark.parametrize("script", SCRIPTS)
def test_every_flag_remains(script, release):
    with mock.patch("common.settle", lambda parser, *_: parser):
        before, after = (runpy.run_path(str(root / script))["parse_args"]([]) for root in (release, ROOT))
    for flag, old in before._option_string_actions.items():
        new = after._option_string_actions[flag]
        assert (new.dest, new.nargs) == (old.dest, old.nargs), flag
        assert new.choices is None or set(old.choices) <= set(new.choices), flag


def tiers(quick):
    marked = [pytest.param(script, marks=() if script == quick else pytest.mark.slow) for script in SCRIPTS]
    return pytest.mark.parametrize("case", marked, indirect=True)


def stop_midway(script, flags, folder):
    with Job(script, flags, folder, 2) as job:
        job.wait_until(lambda: any(len(rows(out)) > 45 for out in [folder / "run", *folder.glob("runs/*")]))
        job.signal_all(signal.SIGTERM)
        job.wait()


@tiers("train_classifier.py")
def test_a_released_script_runs_and_resumes_beside_todays_common(case, release, tmp_path):
    succeed(release / case.script, f"{case.flags} --out released", tmp_path, processes=2)
    shutil.copy(ROOT / "common.py", tmp_path)
    fork = shutil.copy(release / case.script, tmp_path)
    stop_midway(fork, case.flags, tmp_path)
    stopped_at(tmp_path / "run")
    succeed(fork, case.flags, tmp_path, processes=2)
    assert_same_run(tmp_path / "run", tmp_path / "released")
    for old, new in zip(rows(tmp_path / "released"), rows(case.unbroken), strict=True):
        assert old.keys() <= new.keys()
    assert checkpoint(tmp_path / "released").keys() <= checkpoint(case.unbroken).keys()


@tiers("train_vqvae.py")
def test_the_same_command_finishes_what_a_release_left_half_done(case, release, tmp_path):
    flags = f"{case.flags} --out="  # the default folder must be found again, too
    stop_midway(release / case.script, flags, tmp_path)
    (out,) = (tmp_path / "runs").iterdir()
    step = stopped_at(out)
    shutil.copytree(out, tmp_path / "released")
    succeed(release / case.script, f"{flags} --out released --keep-every 1", tmp_path, processes=2)

    refuse(case.script, f"{flags} --out {out} --pixel-range 0 9", tmp_path, "begun without --pixel-range")
    job = succeed(case.script, f"{flags} --keep-every 1", tmp_path, processes=2)
    assert f"resuming at step {step}" in job.stdout and "data changed" not in job.stderr
    assert [row["step"] for row in rows(out, "train")] == list(range(1, STEPS + 1))
    assert len(rows(out, "test")) == 1 and list((tmp_path / "runs").iterdir()) == [out]
    # Another order of sums may part the two in the long run, but a step shows whether all state was taken up.
    ours, theirs = (checkpoint(folder, f"step_{step + 2:07d}.pt")["model"] for folder in (out, tmp_path / "released"))
    if case.script == "train_face.py":
        # BatchNorm cancels this bias, so its gradient is all rounding, which Muon scales up. The mean follows it.
        for name in ("output.2.bias", "output.3.running_mean"):
            del ours[name], theirs[name]
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
