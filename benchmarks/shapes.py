"""Memory use over many array shapes. Run with `python -m benchmarks.shapes [NUMBER]`."""

import os
import resource
import sys
from pathlib import Path

import jax

import nljax as nl
from benchmarks.common import COLD_START_ENV, print_header, print_row


def main(shape_count=300):
    os.environ.update(COLD_START_ENV)
    print_header("shapes", "peak GB", "memory maps")
    for index in range(1, int(shape_count) + 1):
        model, coverage = nl.examples.random_instance([2, 1 + index])
        counts = nl.sample(jax.random.key(0), model, coverage, 10**9)
        assert nl.closed_form(counts, coverage, model.nests).ok
        if index % 50 == 0:
            peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
            print_row(index, f"{peak_gb:.2f}", Path("/proc/self/maps").read_bytes().count(b"\n"))


if __name__ == "__main__":
    main(*sys.argv[1:])
