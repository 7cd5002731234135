"""The diffs of docs/forking.md apply and run."""

import re
import shutil

from support.launch import ROOT, checkpoint, rows, succeed


def test_the_documented_fork(shapes, tmp_path):
    text = (ROOT / "train_classifier.py").read_text()
    for diff in re.findall(r"```diff\n(.*?)```", (ROOT / "docs" / "forking.md").read_text(), re.DOTALL):
        old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != sign) for sign in "+-")
        assert text.count(old) == 1
        text = text.replace(old, new)
    (tmp_path / "mine.py").write_text(text)
    (tmp_path / "wandb.py").write_text("def init(**options): print('mirrored', options['config']['focus'])")
    shutil.copy(ROOT / "common.py", tmp_path)
    flags = f"--data {shapes} --width 4 --steps 1 --focus"
    assert (
        succeed(tmp_path / "mine.py", f"{flags} 0 --out plain", tmp_path, processes=2).stdout.count("mirrored 0") == 1
    )
    succeed(tmp_path / "mine.py", f"{flags} 3 --out focal", tmp_path, processes=2)
    assert rows(tmp_path / "focal")[0]["loss"] < 0.6 * rows(tmp_path / "plain")[0]["loss"]
    assert checkpoint(tmp_path / "focal")["args"]["focus"] == 3

    files = sorted(shapes.glob("train/*/*.png"))
    (tmp_path / "table.csv").write_text("path,label\n" + "".join(f"{file},{file.parent.name}\n" for file in files))
    succeed(
        tmp_path / "mine.py", "--data table.csv --model dense --width 8 --image-size 8 --steps 30 --out dense", tmp_path
    )
    assert checkpoint(tmp_path / "dense")["model"]["encoder.1.weight"].shape == (8, 3 * 8 * 8)
    assert rows(tmp_path / "dense", "val")[-1]["top1"] == 1
