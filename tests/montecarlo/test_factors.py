"""A factor's levels reach the trial with their Python types and arithmetic."""

import enum

import jax.numpy as jnp
import numpy as np
import pytest
from jax import random

import nljax as nl
from nljax.montecarlo.factors import Factor


class Mode(str, enum.Enum):  # noqa: UP042 (Its `str` differs from its value, unlike a StrEnum's.)
    AIR = "air"
    RAIL = "rail"


def test_integer_factor_keeps_its_dtype():
    def draw_remainder(key, n):
        return {"x": random.bits(key, dtype="uint64") % n}

    np.testing.assert_allclose(nl.simulate(draw_remainder, {"n": [2, 10]}).x, [0.5, 4.5], atol=0.1)


def test_factor_that_selects_a_python_branch_is_not_traced():
    def echo_scalar(key, scale):
        return {"x": scale if np.isscalar(scale) else 1.0}

    np.testing.assert_allclose(nl.simulate(echo_scalar, {"scale": [0.5, 2.0]}, runs=2).x, [0.5, 2])


def test_checkpoint_rejects_a_changed_static_level(tmp_path):
    def reduce_draws(key, arm):
        x = random.normal(key, (5,)) + arm["shift"]
        return {"x": x.max() if arm["rule"] == "max" else x.min()}

    def run_simulation(third_rule):
        rules = {"a": "max", "b": "min", "c": third_rule}
        arms = {name: {"rule": rule, "shift": float(name == "c")} for name, rule in rules.items()}
        return nl.simulate(
            reduce_draws, {"arm": arms}, runs=1000, checkpoint=tmp_path / "checkpoint"
        )

    run_simulation("max")
    with pytest.raises(ValueError, match="checkpoint"):
        run_simulation("min")


def test_string_enum_level_reaches_the_trial():
    result = nl.simulate(lambda key, mode: {"x": mode == Mode.AIR}, {"mode": list(Mode)}, runs=2)
    assert result.x.values.tolist() == [1, 0]


def test_string_enum_nests_are_accepted():
    model, coverage = nl.examples.two_by_two()
    nests = [Mode.AIR, Mode.AIR, Mode.RAIL, Mode.RAIL]
    actual = nl.NestedLogit(model.w, model.c, 2.0, nests)
    expected = nl.NestedLogit(model.w, model.c, 2.0, [0, 0, 1, 1])
    np.testing.assert_allclose(actual.probs(coverage), expected.probs(coverage))


def test_integer_level_is_not_cast_to_float():
    def compute_sample_mean(key, size):
        return {"x": 0.0 if size == np.inf else random.normal(key, (size,)).mean()}

    result = nl.simulate(compute_sample_mean, {"size": [4, np.inf]})
    np.testing.assert_allclose(result.x_sd, [0.5, 0], atol=0.02)


@pytest.mark.parametrize(
    ("measure", "levels"),
    [
        (lambda trim: trim is False, [False, 0.1]),
        (lambda n: n**3 % 7, [2, 10**7]),
        (lambda n: n * (2 if isinstance(n, int) else 3), [0.5, 1, 2.5]),
        (lambda n: (jnp.float32(0.1) * n).astype(float), [3.0, 7.0]),
        (lambda n: jnp.uint8(200) + n, [1, 100]),
        (lambda rule: rule.name == "B", list(enum.Enum("Rule", "A B"))),
    ],
)
def test_levels_compute_what_they_compute_in_python(measure, levels):
    result = nl.simulate(lambda key, level_: {"x": measure(level_)}, {"level_": levels}, runs=2)
    assert result.x.values.tolist() == [measure(level) for level in levels]


@pytest.mark.parametrize("levels", [range(20), [0, 0.5, 1, 2]])
def test_integers_and_mixed_numbers_compile_once(levels, compilations):
    result = nl.simulate(lambda key, n, run: {"x": n + run / len(levels)}, {"n": levels}, runs=1)
    assert result.x.values.tolist() == list(levels)
    assert sum("compute_block" in name for name in compilations) == 1


def test_integer_arithmetic_that_cannot_overflow_stays_traced(compilations):
    result = nl.simulate(lambda key, n: {"x": (3 * n - 1) // 2}, {"n": range(20)}, runs=1)
    assert result.x.values.tolist() == [(3 * n - 1) // 2 for n in range(20)]
    assert sum("compute_block" in name for name in compilations) <= 4  # Three are comparisons.


def test_integer_arithmetic_matches_python_at_inner_levels_and_in_rare_events():
    def compute_power(key, a, b):
        return {"x": 2 ** (a - b["exponent"])}

    exponents = {"one": {"exponent": 1}, "three": {"exponent": 3}, "two": {"exponent": 2}}
    result = nl.simulate(compute_power, {"a": [1, 2], "b": exponents}, runs=1)
    assert result.x.values.tolist() == [[1, 0.25, 0.5], [2, 0.5, 1]]

    def draw_rare_event(key, n):
        return {"x": random.uniform(key) < 1e16 / n**3}

    assert nl.simulate(draw_rare_event, {"n": [10**7, 10**8]}).x.max() < 5e-4


def test_mixed_levels_have_the_digest_of_floats():
    mixed, floats = (
        Factor.from_arguments("x", x).describe_levels() for x in ([False, 0.5], [0.0, 0.5])
    )
    assert mixed[1] == floats[1]


def test_only_static_factors_cause_recompilation(compilations):
    def reduce_range(key, size, kind, reduce, scale, run):
        values = scale * (run + jnp.arange(size))
        return {"values": values, "reduced": reduce(values)} | ({"odd": run} if kind == "a" else {})

    grid = {"size": [1, 2], "kind": ["a", "b"], "reduce": {"max": jnp.max}, "scale": [1, 2, 3]}
    result = nl.simulate(reduce_range, grid, runs=5).sel(reduce="max", scale=3)
    assert sum("compute_block" in name for name in compilations) == 4
    np.testing.assert_array_equal(result["values"].sel(kind="b"), [[6, np.nan], [6, 9]])
    np.testing.assert_array_equal(result.reduced, [[6, 6], [9, 9]])
    np.testing.assert_array_equal(result.odd, [[2, np.nan], [2, np.nan]])


def test_factor_is_static_if_any_point_requires_it(paper):
    def count_ones(key, kind, n, q):
        return {f"above_{q}": jnp.ones(n).sum() if kind == "summed" else n}

    result = nl.simulate(count_ones, {"kind": ["a", "summed", "b"], "n": [2], "q": [1]}, runs=1)
    assert (result.above_1 == 2).all()
    with pytest.raises(ValueError, match="samples must be a whole number"):
        nl.simulate(lambda key, n: {"x": nl.sample(key, *paper, n)}, {"n": [10, -5, 20]})
