"""Checkpoints of every released format still open. The files under formats/ are frozen: never make them anew."""

import json
from pathlib import Path

import pytest
from support.launch import rows, succeed
from sync_copies import OURS

FORMATS = Path(__file__).parents[1] / "formats"
STORED = sorted(FORMATS.glob("*/*.pt"))


def test_every_script_has_one():
    assert len(OURS) >= 8 and {f"{file.stem}.py" for file in STORED} >= set(OURS)


@pytest.mark.parametrize("file", STORED, ids=lambda file: f"{file.parent.name}-{file.stem}")
def test_a_stored_checkpoint_gives_its_figures_and_trains_on(file, shapes, tmp_path):
    expected, flags = json.loads(file.with_suffix(".json").read_text()), f"--checkpoint {file} --precision fp32"
    (tmp_path / "shapes").symlink_to(shapes)
    row = succeed(f"{file.stem}.py", f"{flags} --eval", tmp_path).json_lines()[-1]
    for key, value in expected["eval"].items():
        assert row[key] == (pytest.approx(value, rel=1e-3, abs=1e-5) if isinstance(value, float) else value), key
    assert "resuming at step 20" in succeed(f"{file.stem}.py", f"{flags} --out run", tmp_path).stdout
    assert [row["loss"] for row in rows(tmp_path / "run", "train")] == pytest.approx(expected["losses"], rel=1e-3)
