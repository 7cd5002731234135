"""Every script goes through torch's CUDA host code, on stand-ins for the GPUs that count the work and do none."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from benchmarks.acceptance import DATA_FLAGS, USES, write_data, write_images
from support.launch import ROOT, TIMEOUT

pytestmark = pytest.mark.slow
FP16_WAITS = {
    "classifier": 1,
    "byol": 1,
    "face": 2,
    "mac": 1,
    "saccade": 1,
}  # the loss scaler's, for unfused optimisers

# Starting the ranks takes longer than a use, so all uses of a script share one start.
IN_TURN = """
import contextlib, common, train_{script} as script
with common.processes() as device:
    common.processes = lambda: contextlib.nullcontext(device)
    for use in {uses}:
        script.main(f"--checkpoint run/last.pt --workers 0 {{use}}".split())
        common.say(f"finished {{use}}")
"""


def rehearse(script, flags, folder, ranks=2, root=ROOT):
    """What a step launches and waits for, and all that was printed."""
    tool = os.environ.get("PLAINTRAIN_REHEARSE")
    if not tool or not (torch.version.cuda or "").startswith("13"):
        pytest.skip("needs PLAINTRAIN_REHEARSE to name rehearse.py, and torch's CUDA 13 build")
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    command = [sys.executable, tool, "--ranks", str(ranks), root / f"train_{script}.py", *flags.split()]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.splitlines()[-1]), done.stdout


@pytest.mark.parametrize("script", USES)
def test_a_script_trains_resumes_and_is_used_without_waiting_for_the_gpu(script, tmp_path):
    write_data(tmp_path / "digits.npz")
    write_images(tmp_path / "images")
    flags = f"--data digits.npz {DATA_FLAGS.get(script, '')} --steps 60 --keep-every 25 --out run"
    counts, printed = rehearse(script, f"{flags} --precision bf16", tmp_path)
    assert "2 x cuda, bf16" in printed
    assert counts["launches"] > 0
    ranks = 1 if script == "byol" else 2  # on two, torch's SyncBatchNorm waits
    if ranks == 1:
        counts, _ = rehearse(script, f"{flags} --precision bf16 --out alone", tmp_path, ranks)
    assert counts["host_syncs"] == 0 and counts["collectives"] <= 8
    assert torch.load(tmp_path / "run" / "last.pt")["step"] == 60  # so its tensors are on the CPU

    (tmp_path / "run" / "step_0000025.pt").replace(tmp_path / "run" / "last.pt")
    counts, printed = rehearse(script, f"{flags} --precision fp16", tmp_path, ranks)
    assert "resuming at step 25" in printed and counts["host_syncs"] <= FP16_WAITS.get(script, 0)

    uses = ["--eval", *USES[script]]
    shutil.copy(ROOT / "common.py", tmp_path)
    shutil.copy(ROOT / f"train_{script}.py", tmp_path)
    (tmp_path / "train_uses.py").write_text(IN_TURN.format(script=script, uses=uses))
    _, printed = rehearse("uses", "", tmp_path, root=tmp_path)
    assert printed.count("finished --") == len(uses)


def test_the_readmes_command_on_eight_gpus(tmp_path):
    counts, printed = rehearse("vqvae", "--lr 1e-4 --steps 40", tmp_path, ranks=8)
    assert "8 x cuda" in printed and counts["host_syncs"] == 0
