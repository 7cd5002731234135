"""What a step of each default model asks of a GPU, on two ranks in bf16, as a rehearsal counts it.

PLAINTRAIN_REHEARSE=rehearse.py python tests/benchmarks/launches.py
"""

import json
import os
import subprocess
import sys
import tempfile

from acceptance import DATA_FLAGS, ROOT, USES, write_data


def main():
    print("script | launches | collectives | host waits")
    with tempfile.TemporaryDirectory() as folder:
        write_data(f"{folder}/digits.npz")
        for script in USES:
            flags = f"--data digits.npz {DATA_FLAGS.get(script, '')} --steps 60 --precision bf16 --out {script}"
            tool = [sys.executable, os.path.abspath(os.environ["PLAINTRAIN_REHEARSE"]), "--ranks", "2"]
            printed = subprocess.check_output([*tool, ROOT / f"train_{script}.py", *flags.split()], cwd=folder)
            counts = json.loads(printed.splitlines()[-1])
            print(script, counts["launches"], counts["collectives"], counts["host_syncs"], sep=" | ", flush=True)


if __name__ == "__main__":
    main()
