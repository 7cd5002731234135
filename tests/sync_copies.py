"""Carry one script's shared code to the other scripts: the whole appendix, and each definition of the same name.

    python tests/sync_copies.py train_vqvae.py

Imports follow, by way of ruff. Forks, which pyproject.toml does not list, are left alone.
"""

import argparse
import ast
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OURS = [f"{name}.py" for name in re.findall(r'^    "(train_\w+)",', (ROOT / "pyproject.toml").read_text(), re.M)]
APPENDIX = "# ---- Appendix"
# A name that two scripts define means the same code in both, apart from these.
OWN = {"build_model", "train", "validate", "evaluate", "draw_pictures", "use", "parse_args", "open_experiment", "main"}
OWN |= {
    "build_datasets",
    "transform",
    "distribute",
    "load_model",
    "STEPS",
    "EPOCHS",
    "RECIPES",
    "PHOTO_SIZE",
    "OWN_MODELS",
}


def shared_pieces(text):
    """The text of the appendix, and by name that of each definition above it, with its decorators."""
    experiment, banner, appendix = text.partition(APPENDIX)
    lines = experiment.splitlines(keepends=True)
    pieces = {APPENDIX: banner + appendix} if banner else {}
    for node in ast.parse(experiment).body:
        name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else getattr(node, "name", None)
        if name and name not in OWN:
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
            pieces[name] = "".join(lines[first - 1 : node.end_lineno])
    return pieces


def imports(text):
    """The top-level import statements, one for each name that they bind."""
    statements = []
    for node in ast.parse(text).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            origin = f"from {node.module} " if isinstance(node, ast.ImportFrom) else ""
            statements += [f"{origin}import {ast.unparse(name)}\n" for name in node.names]
    return statements


def sync(source, scripts=OURS):
    """Returns the names of the scripts that changed."""
    pieces, needed, changed = shared_pieces(source.read_text()), imports(source.read_text()), []
    for script in scripts:
        file = source.with_name(script)
        text = before = file.read_text()
        for name, old in shared_pieces(text).items():
            text = text.replace("\n" + old, "\n" + pieces.get(name, old), 1)
        if text != before:
            present = imports(text)
            missing = [statement for statement in needed if statement not in present]
            file.write_text(text.replace("\nimport common\n", "\nimport common\n" + "".join(missing)))
            tidy = [sys.executable, "-m", "ruff", "check", "--quiet", "--fix", "--select", "I,F401", script]
            subprocess.run(tidy, cwd=file.parent, check=True)
            changed.append(script)
    return changed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="the script that you edited")
    parser.add_argument("--to", nargs="+", default=OURS, metavar="SCRIPT", help="change only these, forks too")
    args = parser.parse_args()
    if not args.source.is_file():
        parser.error(f"there is no file {args.source}")
    print("changed:", ", ".join(sync(args.source, args.to)) or "nothing")
