"""`nl.fit` on a table against `nl.mle` on the same counts. Run `python -m benchmarks.one_path`."""

import functools

import numpy as np

import nljax as nl
from benchmarks.common import (
    build_synthetic_log,
    print_header,
    print_row,
    time_call,
    time_interleaved,
)

PERIODS, ATTACKS_PER_TARGET = 24, 30


def main():
    print_header("targets", "first fit, s", "fit, ms", "mle, ms", "ratio")
    for target_count in (30, 100, 300):
        sizes, attacks = [10] * (target_count // 10), ATTACKS_PER_TARGET * target_count
        model, coverage, counts, frame = build_synthetic_log(sizes, PERIODS, attacks)
        fit_table = functools.partial(nl.fit, frame, method="mle")
        fit_arrays = functools.partial(nl.mle, counts, coverage, model.nests)
        first_seconds, fit = time_call(fit_table, repeats=1)
        np.testing.assert_allclose(fit.model.w, fit_arrays().model.w, atol=1e-5)
        table_ms, array_ms = 1e3 * time_interleaved(fit_table, fit_arrays)
        print_row(target_count, first_seconds, table_ms, array_ms, table_ms / array_ms)


if __name__ == "__main__":
    main()
