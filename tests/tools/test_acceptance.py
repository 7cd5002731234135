"""The acceptance command, on the CPU and at a tiny size."""

import subprocess
import sys
from pathlib import Path

import pytest

COMMAND = [sys.executable, Path(__file__).parents[1] / "benchmarks" / "acceptance.py"]


@pytest.mark.slow
def test_the_table_shows_what_passed_and_what_failed():
    checks = ["resume", "use", "ranks", "cpu", "fp32"]
    flags = "--width 8 --batch-size 16 --codes 16"  # the classifier has no --codes, so all its runs fail
    options = ["--scripts", "vqvae", "classifier", "--checks", *checks, "--steps", "100", "--flags", flags]
    done = subprocess.run([*COMMAND, *options, "--jobs", "2", "--limit", "240"], capture_output=True, text=True)
    assert done.stdout.startswith("no GPU, torch "), done.stderr
    header, passed, failed = (line.split() for line in done.stdout.split("\n\n")[1].splitlines())
    assert header == ["script", *checks, "loss"]

    cells = dict(zip(header, passed, strict=True))
    assert cells["script"] == "vqvae"
    assert cells["resume"] == "exact", done.stderr
    assert cells["ranks"] == "ok", done.stderr
    assert cells["loss"] == "0.0%", done.stderr  # both runs are on the CPU
    assert float(cells["use"]) < 1e-6
    assert int(cells["cpu"].replace(",", "")) > 0
    assert int(cells["fp32"].replace(",", "")) > 0

    assert failed == ["classifier", *["FAILED"] * 6]
    assert "unrecognized arguments: --codes" in done.stderr
    assert done.returncode == 1
