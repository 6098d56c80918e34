"""Each estimator's error and time per run. Run with `python -m benchmarks.estimators`."""

import functools
import itertools

import nljax as nl
from benchmarks.common import build_instance, print_header, print_row, time_call

RUNS = {"closed_form": 2**19, "gls": 2**18, "mle": 2**14, "mle_lbfgs": 2**11}
"""Runs per timing: enough to make the overhead of a call negligible."""

ERROR_RUNS = 2**11
"""The errors of all estimators are from the same draws."""


def main():
    print_header(
        "nests", "attacks", "estimator", "mse of w", "± ", "over the bound", "failed", "µs a run"
    )
    for shape, samples in itertools.product(("2x2", "5x6"), (10**5, 10**9)):
        for name, runs in RUNS.items():
            run_study = functools.partial(
                nl.study, *build_instance(shape), samples, estimators=[name], progress=False
            )
            result = run_study(runs=ERROR_RUNS).sel(parameter="w").squeeze()
            mse, stderr, bound = (result[x].item() for x in ("mse", "mse_stderr", "crlb"))
            seconds, _ = time_call(run_study, runs=runs, repeats=1)
            errors = f"{mse:.3g}", f"{stderr:.2g}", f"{mse / bound:.2f}"
            failed, microseconds = f"{result.failed.item():.1%}", f"{seconds / runs * 1e6:.3g}"
            print_row(shape, f"{samples:.0e}", name, *errors, failed, microseconds)


if __name__ == "__main__":
    main()
