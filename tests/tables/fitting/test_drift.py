"""Logs whose risk changes over time, and the times of their periods."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import nljax as nl
from benchmarks.advice import evaluate_world
from nljax.estimators.pooling import drift
from nljax.tables.fitting.timeline import find_period_times
from tests.references import drift_reference, log_worlds
from tests.tables.samples import build_world_log


@pytest.mark.parametrize(
    ("kind", "options", "min_score"),
    [("reactive", {}, 0.6), ("prevent_only", {}, 0.8), ("snares", {"detection": 0}, 0.8)],
)
def test_plans_score_well_where_the_static_model_fails(kind, options, min_score):
    worlds = [log_worlds.make_world(kind, seed, 1500) for seed in range(6)]
    outcomes = pd.DataFrame([evaluate_world(world, **options) for world in worlds])
    assert outcomes.score.mean(skipna=False) > min_score
    assert outcomes.is_covered.mean() > 0.6
    assert not outcomes.is_misleading.any()


def test_drift_basis_matches_the_reference():
    totals = np.random.default_rng(0).poisson(9, 52).astype(float)
    basis = drift.build_drift_basis(np.arange(52.0), totals, 4, max_count=96)
    expected = drift_reference.build_drift_basis(totals, 4)
    assert_allclose(basis.logged, expected[:52], atol=1e-9)
    assert_allclose(basis.forecast, expected[52:].mean(0), atol=1e-9)
    assert len(drift.build_drift_basis(np.arange(365.0), np.ones(365), 4, 96).forecast) == 79


@pytest.mark.parametrize(("kind", "detection"), [("seasons", None), ("snares_tips", 0.25)])
def test_forecast_matches_the_reference(kind, detection):
    world, table, _ = build_world_log(kind)
    model = drift_reference.DriftModel(world.counts, world.coverage, world.nests, detection)
    draws = model.fit_posterior().sample_draws(np.random.default_rng(0), 200)
    current = world.coverage.mean(0)
    scaled = draws.gamma[:, world.nests] * (draws.w * current + draws.c)
    expected = np.log(drift_reference.compute_choice(scaled, draws.gamma, world.nests).shares)
    actual = nl.fit(table, detection=detection).plausible({}).log_probs(current)
    assert (abs(actual.mean(0) - expected.mean(0)) < 0.6 * expected.std(0)).all()
    assert_allclose((actual.std(0) / expected.std(0)).mean(), 1, atol=0.15)


def test_period_order_is_independent_of_row_order():
    _, table, _ = build_world_log("seasons")
    expected, shuffled = nl.fit(table), table.sample(frac=1, random_state=0)
    dates = pd.Timestamp("2026-01-05") + pd.to_timedelta(7 * shuffled.period, "D")
    for names in (dates.dt.strftime("%d/%m/%Y"), "week " + shuffled.period.astype(str)):
        actual = nl.fit(shuffled.assign(period=names))
        assert_allclose(actual.utility, expected.utility, atol=1e-6)
    unordered = nl.fit(table.assign(period=table.period.map(lambda k: "x" * (k + 1))))
    assert (expected.horizon, unordered.horizon) == (4, None)
    assert "no order in time" in " ".join(unordered.findings)
    assert_allclose(unordered.utility, nl.fit(table, drift=False).utility, atol=1e-9)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([202701, 202611, 202612], [2, 0, 1]),
        (["10", "9", "2"], [2, 1, 0]),
        (["2026-01-05", "2026-01-12", "2026-01-19", "2026-02-09"], [0, 1, 2, 5]),
        (["2027-W01", "2026-W52", "2026-W9"], [2, 1, 0]),
        (["01/03/2026", "01/01/2026", "01/02/2026"], [2, 0, 1]),
        ([("2026-01-06", "day"), ("2026-01-05", "day"), ("2026-01-05", "night")], [1, 0, 0]),
        (["01/02/2026", "02/01/2026"], None),
        (["2026.9", "2026.11"], None),
        (["01.2024", "02.2024", "01.2025"], None),
        (["before", "after"], None),
        (["shift 1 day 2", "shift 2 day 1"], None),
        ([(1, 2), (2, 1)], None),
    ],
)
def test_period_times(names, expected):
    times = find_period_times(pd.Index(names))
    assert (times if times is None else times.tolist()) == expected
