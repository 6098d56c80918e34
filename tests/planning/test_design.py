import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import nljax as nl
from benchmarks import adaptive
from nljax.cli import app


def compute_trace(model, coverage, samples=1):
    return sum(np.asarray(variance).sum() for variance in nl.cramer_rao(model, coverage, samples))


def test_a_design_is_feasible_and_beats_random_designs(paper):
    model, lower = paper[0], np.array([0.1, 0, 0, 0.05])
    design = jax.device_get(nl.design(model, budget=0.9, lower=lower, upper=0.6))
    assert (design.coverage >= lower).all()
    assert design.coverage.max() <= 0.6
    assert design.coverage.sum(1).max() <= 0.9 + 1e-12
    trace = compute_trace(model, design.coverage, 3 * design.share)
    np.testing.assert_allclose(design.trace, trace)
    random_coverages = lower + 0.5 * np.random.default_rng(0).dirichlet([0.5] * 4, (300, 3))
    assert trace < min(compute_trace(model, coverage) for coverage in random_coverages)


@settings(max_examples=4)
@given(st.integers(0, 10**6))
def test_every_design_is_feasible(paper, seed):
    rng = np.random.default_rng(seed)
    w = rng.normal(size=4) * rng.choice([0.1, 1, 10], 4)
    model = nl.NestedLogit(w, paper[0].c, rng.choice([1, 3], 2), paper[0].nests)
    lower, upper = rng.choice([0, 0.2], 4), rng.choice([0.21, 0.6, 1], 4)
    budget = lower.sum() + rng.choice([0.01, 0.5, 10])
    design = jax.device_get(nl.design(model, budget=budget, lower=lower, upper=upper))
    assert ((lower <= design.coverage) & (design.coverage <= upper)).all()
    assert design.coverage.sum(1).max() <= budget + 1e-12
    np.testing.assert_allclose(design.share.sum(), 1)


def test_a_design_for_100_targets_beats_random_designs():
    model, _ = nl.examples.random_instance([10] * 10, seed=11)
    design = jax.device_get(nl.design(model, budget=1.0, starts=2))
    assert design.coverage.sum(1).max() <= 1 + 1e-12
    random_coverages = np.random.default_rng(0).dirichlet([0.3] * 100, (30, 3))
    assert 2 * design.trace < min(compute_trace(model, coverage) for coverage in random_coverages)


def test_an_adaptive_design_needs_1000_times_fewer_attacks():
    assert adaptive.measure_savings(repeats=2, starts=2)[2] > 1000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": -1}, "0 or more"),
        ({"lower": 0.3}, "at least 1.2"),
        ({"upper": [1, 0, 1, 1]}, "fix the coverage of target 1"),
        ({"coverages": 2}, "from 3"),
        ({"nests": [0, 0, 1, 1]}, "either a model or"),
    ],
)
def test_invalid_design_arguments_are_rejected(paper, options, message):
    with pytest.raises(ValueError, match=message):
        nl.design(paper[0], **options)


def test_design_command_prints_the_coverages_and_the_sample_size():
    output = CliRunner().invoke(app, ["design", "--equal-shares"], catch_exceptions=False).output
    assert "0.474" in output
    assert 10**4 < int(output.split("in gamma:")[1].replace(",", "")) < 10**6
