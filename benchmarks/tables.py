"""`nl.fit` on survey data and on a large CSV. Run with `python -m benchmarks.tables`."""

import functools
import tempfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import nljax as nl
from benchmarks.common import build_synthetic_log, print_header, print_row, time_call

MODE_COUNT = 8
TREE_NESTS = {"rail": [0, 1], "road": [2, 3, 4], "public": ["rail", "road"], "slow": [6, 7]}
FLAT_NESTS = {"public": [0, 1, 2, 3, 4], "slow": [6, 7]}
OPTIONS = {
    "one level of nests": {},
    "weights, an offset and levels": {
        "weights": "weight",
        "offset": "size",
        "shared": ["cost", "grade"],
    },
    "nests within nests": {"nests": TREE_NESTS},
}


def sample_survey(choice_count, seed=0):
    rng, gamma = np.random.default_rng(seed), {"rail": 3, "road": 2, "public": 1.5, "slow": 2}
    cost = rng.uniform(size=(choice_count, MODE_COUNT))
    truth = nl.TreeLogit(np.full(MODE_COUNT, -3.0), np.zeros(MODE_COUNT), gamma, TREE_NESTS)
    period, target = np.indices(cost.shape).reshape(2, -1)
    columns = {
        "cost": cost.ravel(),
        "attacks": np.ravel(nl.sample(jax.random.key(seed), truth, cost, 1)),
        "weight": rng.uniform(0.5, 2, choice_count)[period],
        "size": rng.normal(0, 0.01, cost.size),
        "grade": rng.choice(["low", "mid", "high"], cost.size),
    }
    return pd.DataFrame({"period": period, "target": target} | columns)


def report_surveys():
    print_header("choices", "model", "first fit, s", "fit, ms", "predict, ms")
    for choice_count in (2_000, 50_000):
        frame = sample_survey(choice_count)
        for name, options in OPTIONS.items():
            run_fit = functools.partial(
                nl.fit, frame, **{"shared": ["cost"], "nests": FLAT_NESTS} | options
            )
            first_seconds, fit = time_call(run_fit, repeats=1)
            assert abs(fit.coefficients.estimate["cost"] + 3) < 0.5
            fit_ms, predict_ms = 1e3 * time_call(run_fit)[0], 1e3 * time_call(fit.predict, frame)[0]
            print_row(choice_count, name, first_seconds, fit_ms, predict_ms)


def report_csv_reading():
    print_header("periods", "from a DataFrame, s", "from CSV, s")
    frame = build_synthetic_log([4, 3, 3], 10**6, 3)[-1].round(4)
    with tempfile.TemporaryDirectory() as directory:
        frame.to_csv(path := Path(directory, "log.csv"), index=False)
        nl.fit(frame, method="mle")
        (frame_seconds, frame_fit), (csv_seconds, csv_fit) = (
            time_call(nl.fit, source, method="mle", repeats=1) for source in (frame, path)
        )
    np.testing.assert_allclose(frame_fit.coefficients, csv_fit.coefficients, 1e-6)
    print_row(f"{frame_fit.periods:,}", frame_seconds, csv_seconds)


if __name__ == "__main__":
    report_surveys()
    report_csv_reading()
