"""The time to an answer from a new process. Run with `python -m benchmarks.first_calls [PATTERN]`.

Each job runs with an empty compilation cache, and then again with the cache that it filled.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import COLD_START_ENV, print_header, print_row, time_call

FIRST_STUDY = """
import time, nljax as nl
study, paper = nl.study, nl.examples.two_by_two()
start = time.perf_counter()
study(*paper, 10**6)
print(time.perf_counter() - start)
"""
FIT_ARGUMENTS = (
    "examples/patrols.csv --incidents examples/incidents.csv --period week --target station "
    "--nest line --coverage hours --full-coverage 56"
)
COMMANDS = [
    "--help",
    f"fit {FIT_ARGUMENTS} --out {{out}}/fit",
    "defend {out}/fit/fit.json examples/stations.csv --budget 6 --out {out}/plan",
    "design",
    "study --out {out}/study",
    "dynamic --out {out}/dynamic",
]


def time_process(cache_directory, *command):
    """Return the wall time and the stdout of `command`."""
    environment = COLD_START_ENV | {"NLJAX_CACHE": cache_directory}
    return time_call(subprocess.check_output, command, env=environment, repeats=1)


def report_library():
    with tempfile.TemporaryDirectory() as cache_directory:
        script = sys.executable, Path(__file__).with_name("typical.py")
        (cold_seconds, cold_output), (cached_seconds, cached_output) = (
            time_process(cache_directory, *script) for _ in range(2)
        )
    assert json.loads(cold_output)["answers"] == json.loads(cached_output)["answers"]
    print_row("the typical script", cold_seconds, cached_seconds)
    with tempfile.TemporaryDirectory() as cache_directory:
        seconds = (
            float(time_process(cache_directory, sys.executable, "-c", FIRST_STUDY)[1])
            for _ in range(2)
        )
        print_row("a study of 10,000 runs, after the imports", *seconds)


def report_commands(pattern):
    nljax = Path(sys.executable).with_name("nljax")
    with tempfile.TemporaryDirectory() as directory:
        for command in filter(re.compile(pattern).search, COMMANDS):
            name = command.split()[0]
            seconds = []
            for repeat in range(2):
                arguments = command.format(out=f"{directory}/{repeat}").split()
                seconds.append(time_process(f"{directory}/{name}", nljax, *arguments)[0])
            print_row(f"nljax {name}", *seconds)


def main(pattern=""):
    print_header("job", "nothing cached, s", "a later process, s")
    if re.search(pattern, "library"):
        report_library()
    report_commands(pattern)


if __name__ == "__main__":
    main(*sys.argv[1:])
