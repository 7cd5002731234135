"""The parts of common.py that need no second process. test_promises.py has the rest."""

import json
import math
import random
from pathlib import Path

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


@pytest.mark.parametrize("kernel", [1, 3, 5, 7])
@pytest.mark.parametrize("size", [(1, 1), (8, 1), (1, 8), (2, 2)])
def test_a_strided_convolution_has_its_true_gradients_in_bf16_on_the_narrowest_maps(kernel, size):
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(64, 128, kernel, 2, kernel // 2).to(memory_format=torch.channels_last)
    images = torch.randn(4, 64, *size, requires_grad=True)

    def results(outputs):
        return outputs.float(), *torch.autograd.grad(outputs.square().mean(), [images, layer.weight])

    expected = results(layer(images))
    autocast = common.autocast(layer, "bf16", torch.device("cpu"))
    for _ in range(5):  # the fault reads memory that it has not written, and shows only where that holds something
        torch.full([2**20], math.nan)
        with autocast:
            outputs = layer(images)
        assert outputs.dtype == torch.bfloat16
        for value, true in zip(results(outputs), expected, strict=True):
            assert value.shape == true.shape and (value - true).norm() < 0.02 * true.norm()


@pytest.mark.parametrize(("best", "step", "stale"), [("-loss", 2, 2), ("loss", 1, 3), ("absent", None, 4)])
def test_best_follows_val_alone(best, step, stale, group, tmp_path):
    run = common.RunFolder(
        train_vqvae.parse_args(f"--steps 4 --out {tmp_path}".split()), (0, {"train": torch.arange(2)}), best
    )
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


@pytest.mark.parametrize(
    ("groups", "limit", "expected"),
    [
        ("0::/", {}, 4096),
        ("0::/", {"memory.max": "max"}, 4096),
        ("0::/", {"memory.max": "1000"}, 500),
        ("0::/job/step", {"job/memory.max": "600", "job/step/memory.max": "max"}, 300),
        ("5:cpu:/other\n4:memory:/job", {"memory/job/memory.limit_in_bytes": "800", "other/memory.max": "2"}, 400),
    ],
)
def test_spare_memory_is_a_ranks_share_within_any_limit(groups, limit, expected, tmp_path, monkeypatch):
    files = {"proc/meminfo": "MemFree: 1 kB\nMemAvailable:   8 kB\n", "proc/self/cgroup": groups}
    for name, text in (files | {f"sys/fs/cgroup/{name}": text for name, text in limit.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(common, "Path", lambda top, *rest: Path(f"{tmp_path}{top}" if top[:1] == "/" else top, *rest))
    monkeypatch.setattr(common, "LOCAL_WORLD", 2)
    assert common.spare_memory() == expected


def test_progress_goes_by_the_clock_and_says_of_what(monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    monkeypatch.setattr(common, "QUIET_SECONDS", 5)
    for _ in common.progress(range(4), "4 photographs"):
        clock[0] += 3
    assert capsys.readouterr().err.splitlines() == ["4 photographs: 50% done", "4 photographs: 100% done"]


def test_slow_steps_show_between_rows_and_a_row_shows_every_term(group, tmp_path, monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    run = common.RunFolder(
        train_vqvae.parse_args(f"--steps 3 --out {tmp_path}".split()), (0, {"train": torch.arange(2)}), None
    )
    run.resume(model=torch.nn.Linear(1, 1))
    for step in (1, 2, 3):
        run.begin_step(step)
        run.means.add(1, loss=1.0, my_term=0.25)
        clock[0] += 8
    run.log_train(0.1)
    run.finish("")
    out, err = capsys.readouterr()
    assert err.splitlines() == ["step 1/3  8 images/s  0:00:16 left", "step 2/3  8 images/s  0:00:08 left"]
    assert "loss 1  my_term 0.25" in out


def test_init_gives_counts_and_a_few_names(capsys):
    model = torch.nn.Sequential(*[torch.nn.Linear(1, 1) for _ in range(30)])
    common.take_weights(model, "file", dict(list(model.state_dict().items())[:5]) | {"spare": torch.ones(1)})
    taken, fresh, unused = capsys.readouterr().out.splitlines()
    assert "5 tensors taken" in taken and "1 tensors in the file but unused: spare" in unused
    assert "55 tensors left as initialised: 2.bias, " in fresh and len(fresh) < 120
