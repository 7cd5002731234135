"""The parts of common.py that need no second process. test_promises.py has the rest."""

import json
import math
import random

import pytest
import torch
from support.launch import checkpoint

import common
import train_vqvae


def test_every_epoch_has_each_sample_once_on_any_number_of_ranks(monkeypatch):
    choose = random.Random(0).randint
    for _ in range(50):
        count, batch, world = choose(1, 30), choose(1, 40), choose(1, 9)
        monkeypatch.setattr(common, "WORLD", world)
        stream = torch.full((count, batch), -1)  # `count` steps are `batch` whole epochs
        for rank in range(world):
            monkeypatch.setattr(common, "RANK", rank)
            for step in range(count):
                stream[step, rank::world] = common.batch_indices(count, batch, 3, step + 1)
        assert (stream.view(batch, count).sort().values == torch.arange(count)).all()


def test_the_order_changes_with_epoch_and_seed():
    assert len({tuple(common.batch_indices(50, 50, s, step).tolist()) for s in (0, 1, 2**32) for step in (1, 2)}) == 6


def test_draws_depend_on_every_key_and_nothing_else():
    def draw(*keys):
        common.seed_step(*keys)
        return torch.rand(()).item()

    assert draw(1, 2) == draw(1, 2)
    assert len({draw(seed, step) for seed in (0, 1, 2**32) for step in (0, 1, 2**32)}) == 9


def test_means_weigh_by_samples(group):
    means = common.Means()
    means.add(3, loss=torch.tensor(1.0))
    means.add(1, loss=torch.tensor(5.0))
    assert means.result() == {"loss": 2, "count": 4}


def test_json_is_strict():
    assert json.loads(common.to_json({"a": math.nan, "b": -math.inf, "c": 1.5})) == {"a": None, "b": None, "c": 1.5}


@pytest.mark.parametrize(("flags", "expected"), [({"avx512_f": True}, "fp32"), ({"amx_bf16": True}, "bf16")])
def test_auto_takes_bf16_only_where_it_is_native(flags, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags)
    assert common.choose_precision("auto", torch.device("cpu")) == expected
    assert common.choose_precision("fp16", torch.device("cpu")) == "fp16"


@pytest.mark.parametrize(("best", "step", "stale"), [("-loss", 2, 2), ("loss", 1, 3), ("absent", None, 4)])
def test_best_follows_val_alone(best, step, stale, group, tmp_path):
    run = common.RunFolder(train_vqvae.parse_args(f"--steps 4 --out {tmp_path}".split()), 0, best)
    run.resume(model=torch.nn.Linear(1, 1))
    for now, loss in enumerate([1.0, 0.8, 0.9, 0.85], 1):
        run.begin_step(now)
        if run.log_val({"loss": loss}):
            run.save("best.pt")
    run.log_row("test", {"loss": 0.0})
    run.finish("")
    assert run.state["stale"] == stale
    assert (checkpoint(tmp_path, "best.pt")["step"] if (tmp_path / "best.pt").exists() else None) == step


@pytest.mark.skipif(not torch.set_flush_denormal(False), reason="this processor cannot flush them")
def test_denormal_numbers_are_zero_only_while_a_script_runs():
    small = torch.tensor(1e-30)
    with common.processes():
        assert (small * 1e-10).item() == 0
    assert (small * 1e-10).item() == pytest.approx(1e-40, rel=1e-3, abs=0)
