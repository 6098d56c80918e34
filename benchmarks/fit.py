"""`nl.fit` against Biogeme and Larch on Swissmetro.

Run `python -m benchmarks.fit SWISSMETRO.csv PYTHON`, where PYTHON is that of an environment with
`pip install biogeme larch`. The file has the columns case, alternative, chosen, time and cost.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.common import print_header, print_row, time_call

OPTIONS = (
    "--period case --target alternative --attacks chosen --nest existing=train,car "
    "--shared time,cost --constants train,car --json"
)


def main(data_path, peers_python):
    data_path = str(Path(data_path).resolve())
    script = str(Path(__file__).with_name("fit_peers.py"))
    print_header("tool", "warm, ms", "warm, ms of CPU", "first process, s", "later processes, s")
    with tempfile.TemporaryDirectory() as directory:
        env = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}

        def run_fit(*command, **extra_env):
            output = subprocess.check_output(
                command, cwd=directory, env=env | extra_env, stderr=subprocess.PIPE, text=True
            )
            report = json.loads(output[max(output.rfind("\n{"), 0) :])
            assert abs(report["log_likelihood"] + 5236.900) < 0.01, report
            return report

        for tool in ("nljax", "biogeme", "larch"):
            python = sys.executable if tool == "nljax" else peers_python
            warm = run_fit(python, "-P", script, tool, data_path, "15")
            command, cache_env = [python, "-P", script, tool, data_path, "0"], {}
            if tool == "nljax":
                command = [str(Path(python).with_name("nljax")), "fit", data_path, *OPTIONS.split()]
                cache_env = {"NLJAX_CACHE": f"{directory}/compiled", "NLJAX_OPTIMIZE": "0"}
            first_seconds, later_seconds = (
                time_call(run_fit, *command, repeats=n, **cache_env)[0] for n in (1, 3)
            )
            wall_ms, cpu_ms = 1e3 * median(warm["wall"]), 1e3 * median(warm["cpu"])
            print_row(tool, wall_ms, cpu_ms, first_seconds, later_seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
