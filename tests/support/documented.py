"""The commands in the README, the docs and the scripts' docstrings."""

import re
import shlex

from support.launch import ROOT


def documented_commands(script, launcher="python|torchrun", root=ROOT):
    """The flags of each command that runs the script."""
    files = [root / "README.md", *sorted(root.glob("docs/*.md")), *sorted(root.glob("train_*.py"))]
    text = "\n".join(file.read_text() for file in files).replace("\\\n", " ").replace("$lr", "0.01")
    return [
        shlex.split(flags) for flags in re.findall(rf"(?:{launcher})(?: +--\S+)* +{script}\.py([^\n`|#&\"]*)", text)
    ]


def shrink(flags, data):
    """A recipe with its data, length and batch cut down, and nothing else changed."""
    kept = re.sub(r"--(epochs|steps) \d+|--download", "", shlex.join(flags))
    return f"{kept} --data {data} --steps 2 --batch-size 8 --out run"
