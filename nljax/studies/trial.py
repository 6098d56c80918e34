"""One run of a study: draw attacks, fit them with every estimator, and score the fits."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from nljax.choice.attacker import Attacker
from nljax.choice.model import NestedLogit
from nljax.choice.nests import Nests
from nljax.defence.payoffs import Payoffs
from nljax.estimators.fit import Fit
from nljax.montecarlo.summary import Record
from nljax.montecarlo.variables import build_record
from nljax.sampling.multinomial import Multinomials
from nljax.studies.estimation_errors import Score, get_parameters, map_to_nests, score_fit
from nljax.studies.estimator_registry import Method, get_nests
from nljax.studies.measures import Measure, RunData, apply_measure, compute_regret


class Point(NamedTuple):
    """One attacker, one design and one sample size."""

    truth: Any
    coverage: Any
    attacks: Int[Any, " K"]
    seed: Int[Any, ""]
    payoffs: Payoffs | None
    optimum: Float[Any, ""]
    """The value of the best plan against the truth, if there are `payoffs`."""


class StudyTrial(NamedTuple):
    """Every array of its record starts with an axis of methods, except for the kept counts."""

    methods: tuple[Method, ...]
    nests: Nests | Attacker | None
    """Overrides the true nests for the estimators."""
    measures: dict[str, Measure]
    keeps_runs: bool

    def __call__(self, point: Point, run: Int[Array, ""]) -> Record:
        truth, coverage = point.truth, point.coverage
        key = _derive_key(point.seed, point.attacks)
        counts = Multinomials.from_probs(key, truth.probs(coverage), point.attacks).sample_run(run)
        data, (nests, gamma) = RunData(truth, coverage, counts), self.get_estimator_inputs(truth)
        scores, measures, estimates = [], [], []
        for method in self.methods:
            fit = method.fit_run(counts, coverage, nests, gamma)
            scores.append(score := score_fit(fit, truth, run))
            measures.append(_mask_failed(score, self._compute_measures(fit, data, method, point)))
            if self.keeps_runs:
                estimates.append(_mask_failed(score, _get_estimates(fit, nests)))

        stacked = _stack_scores(scores)
        record = build_record(_stack_padded(measures), self.keeps_runs, rank=1)
        kept = (record.kept, _stack_padded(estimates), counts.astype(int)) if estimates else None
        return record._replace(totals=stacked.terms, coarse=stacked.error, kept=kept)

    def get_estimator_inputs(self, truth: Any) -> tuple[Any, Any]:
        """The estimators' `nests` argument, and its true γ: NaN for a nest that `truth` lacks."""
        true_nests = truth.nests if isinstance(truth, NestedLogit) else None
        argument = true_nests if self.nests is None else self.nests
        if true_nests is None or (nests := get_nests(argument)) is None:
            return argument, None
        if nests == true_nests:
            return argument, truth.gamma
        return argument, jnp.where(nests.lone, 1, map_to_nests(nests, truth.gamma, true_nests))

    def _compute_measures(self, fit: Fit, data: RunData, method: Method, point: Point) -> dict:
        values = {}
        if point.payoffs is not None:
            values["regret"] = compute_regret(fit, data.truth, point.payoffs, point.optimum)
        for name, function in self.measures.items():
            added = apply_measure(name, function, fit, data, method.known_gamma)
            if duplicates := values.keys() & added.keys():
                raise ValueError(f"Two measures are called {duplicates.pop()!r}; rename one.")
            values |= added
        return values


@jax.jit
def _derive_key(seed: Int[Array, ""], attacks: Int[Array, " K"]) -> Array:
    """It ignores the attacker, so that all points of a γ grid share their uniform numbers."""
    key = jax.random.key(seed)
    for word in (attacks.sum() >> 32, attacks.sum()):
        key = jax.random.fold_in(key, word.astype(jnp.uint32))
    return key


def _get_estimates(fit: Fit, requested_nests: Any) -> dict[str, Array]:
    """With the last c at 0, and γ for each of `requested_nests` that has several targets."""
    model, values = fit.model, get_parameters(fit.model)
    if isinstance(model, NestedLogit):
        nests = get_nests(requested_nests) or model.nests
        gamma = map_to_nests(nests, model.gamma, model.nests)
        values |= {"c": model.c - model.c[-1], "gamma": jnp.where(nests.lone, jnp.nan, gamma)}
    return values


def _mask_failed(score: Score, values: dict[str, Array]) -> dict[str, Array]:
    return {key: jnp.where(score.is_usable, x.astype(float), jnp.nan) for key, x in values.items()}


@jax.jit
def _stack_scores(scores: list[Score]) -> Score:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *scores)


def _stack_padded(by_method: list[dict[str, Array]]) -> dict[str, Array]:
    """Stack on an axis of methods, with NaN where a method has fewer entries, or none."""
    stacked = {}
    for name in dict.fromkeys(name for values in by_method for name in values):
        arrays = {index: values[name] for index, values in enumerate(by_method) if name in values}
        shapes = [array.shape for array in arrays.values()]
        if len(set(map(len, shapes))) > 1:
            raise ValueError(f"The measure {name!r} must have as many axes for every estimator.")
        stacked[name] = jnp.full((len(by_method), *np.max(shapes, axis=0).astype(int)), jnp.nan)
        for index, array in arrays.items():
            stacked[name] = stacked[name].at[index, *map(slice, array.shape)].set(array)
    return stacked
