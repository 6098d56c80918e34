"""Targets that are in the payoffs but not in the log."""

import numpy as np
import pandas as pd
import pytest

import nljax as nl
from tests.tables.samples import build_world_log


def test_new_target_takes_its_nests_prior():
    """A target that is left out of the log gets about the attacks that it truly has."""
    is_covered = []
    for seed in range(12):
        world, table, payoffs = build_world_log("control", seed)
        fit = nl.fit(table.query("target != 29"), prevention=0)
        advice = fit.defend(payoffs.assign(nest=world.nests), 6)
        assert (advice.new_targets, advice.targets.current["29"]) == (["29"], 0)
        coverage = advice.coverage.to_numpy()
        low, high = np.quantile(advice._game.compute_rates(coverage[None])[:, 0, -1], [0.05, 0.95])
        assert high < 25 * low
        is_covered.append(low < world.compute_rate(coverage)[-1] < high)
    assert np.mean(is_covered) >= 0.75


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"target": "Total"}, "'Total'.* is not in the log"),
        ({"target": "new", "nest": 9}, "no nest '9'"),
    ],
)
def test_new_target_must_name_a_known_nest(surge_case, row, message):
    _, fit, payoffs = surge_case
    with pytest.raises(ValueError, match=message):
        fit.defend(pd.concat([payoffs, payoffs[:1].assign(**row)]), 6)


def test_new_target_may_form_a_singleton_nest(surge_case):
    _, fit, payoffs = surge_case
    advice = fit.defend(pd.concat([payoffs, payoffs[:1].assign(target="new", nest="new")]), 6)
    assert advice.new_targets == ["new"]
    assert advice.targets.planned_share["new"] > 0.01
