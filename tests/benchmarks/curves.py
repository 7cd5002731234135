"""Plot quality against CPU time, for each script and its peer.

    python tests/benchmarks/curves.py --fashion /usr/share/datasets/fashion-mnist --cifar cifar10-10k --faces faces

Each point is a whole run of seed 0 with its own schedule; a peer's last point is its run in the contest.
Runs are shared with run.py through `--results`.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from run import CONTESTS, ROOT, our_row, peer_row

LENGTHS = {
    "mac": (150, 400, 1200, 3000),
    "vae": (300, 1000, 3000),
    "face": (50, 150, 450),
    "vqvae": (100, 300, 1000),
    "classifier": (200, 600, 2000),
    "byol": (60, 170, 500, 1000),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("--fashion", "--cifar", "--faces"):
        parser.add_argument(name, required=True, help="the folder of that data set")
    parser.add_argument("--results", type=Path, default=ROOT / "runs" / "benchmark.jsonl")
    parser.add_argument("--to", type=Path, default=ROOT / "docs" / "benchmarks.png")
    args = parser.parse_args()
    args.results.parent.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)

    figure, panels = plt.subplots(2, 3, figsize=(11, 6), layout="constrained")
    for panel, (name, lengths) in zip(panels.flat, LENGTHS.items(), strict=True):
        contest, folder = CONTESTS[name], {"byol": args.cifar, "face": args.faces}.get(name, args.fashion)
        shorter = [replace(contest, seconds=contest.seconds / divisor) for divisor in (27, 9, 1)]
        curves = {
            f"train_{contest.script}.py": [our_row(contest, folder, steps, 0, args.results) for steps in lengths],
            contest.peer.replace("_", " "): [peer_row(short, folder, 0, args.results) for short in shorter],
        }
        metric = contest.metric.lstrip("-")
        for (label, rows), style in zip(curves.items(), ["o-", "s--"], strict=True):
            panel.semilogx([row["cpu_s"] for row in rows], [row[metric] for row in rows], style, label=label)
        panel.set(xlabel="CPU seconds", ylabel=metric + " (lower is better)" * (metric != contest.metric))
        panel.set_xticks(ticks := [10, 30, 100, 300, 1000], map(str, ticks))
        panel.minorticks_off()
        panel.legend(fontsize=8)
    figure.savefig(args.to, dpi=80)


if __name__ == "__main__":
    main()
