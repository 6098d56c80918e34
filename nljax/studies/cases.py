"""A study's data-generating inputs: the true attackers, and the designs of coverages."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from nljax import checks
from nljax.choice.attacker import (
    Attacker,
    compute_validated_log_probs,
    get_batch_shape,
    require_attacker,
)
from nljax.choice.model import NestedLogit, is_nested_logit
from nljax.choice.nests import Nests
from nljax.montecarlo.factors import format_label
from nljax.montecarlo.levels import Index, Levels, group_by_kind
from nljax.montecarlo.trial import is_data


class GammaAxis(NamedTuple):
    """One dimension of the γ grid."""

    nest: int | None
    """None if the values apply to every nest."""
    values: Float[np.ndarray, " n"]


@dataclass(frozen=True)
class Truths:
    """The true attackers, each at every point of the γ grid."""

    attackers: Levels
    labels: list[Any] | None
    """None if there is one attacker, and no dimension for it."""
    gamma_grid: tuple[GammaAxis, ...]

    @classmethod
    def from_arguments(cls, model: Any, gamma_grid: Any) -> "Truths":
        if is_nested_logit(model) and model.batch and model.w.size:
            attackers = Levels.from_stack(_flatten_batch(model))
            labels = list(range(len(attackers)))
        else:
            if isinstance(model, Mapping):
                labels, models = list(map(format_label, model)), model.values()
            elif isinstance(model, list | tuple):
                labels, models = list(range(len(model))), model
            elif isinstance(model, Attacker) and (batch_shape := get_batch_shape(model)):
                models = list(map(jax.device_get(model).__getitem__, np.ndindex(batch_shape)))
                labels = list(range(len(models)))
            else:
                labels, models = None, [model]
            if not models:
                raise ValueError("There is no attacker to study; give at least one.")
            attackers = Levels.from_trees(list(map(_check_single_attacker, models)))
        return cls(attackers, labels, _check_gamma_grid(gamma_grid, attackers.stacks))

    @property
    def grid_shape(self) -> tuple[int, ...]:
        return tuple(len(axis.values) for axis in self.gamma_grid)

    @property
    def gamma_count(self) -> int:
        return math.prod(self.grid_shape)

    @property
    def kinds(self) -> Int[np.ndarray, " cases"]:
        """Of the cases, which are the (attacker, index in the γ grid) pairs in row-major order."""
        return np.repeat(self.attackers.kinds, self.gamma_count)

    def get_truth(self, case: Index) -> Any:
        """For a vector of cases of one kind, the parameters that vary get a first axis."""
        attacker, grid_index = divmod(case, self.gamma_count)
        truth = self.attackers[attacker]
        if not self.gamma_grid:
            return truth
        gamma = truth.gamma * np.ones((*np.shape(case), 1))
        indices = np.unravel_index(grid_index, self.grid_shape)
        for axis, index in zip(self.gamma_grid, indices, strict=True):
            gamma[..., slice(None) if axis.nest is None else [axis.nest]] = axis.values[index, None]
        return NestedLogit.build_unchecked(truth.w, truth.c, gamma, truth.nests)

    def get_batch(self, cases: Int[np.ndarray, " n"]) -> Any:
        """The attackers of `cases`, which are of one kind, with a first axis on every data leaf."""

        def broadcast_leaf(leaf: Any, single: Any) -> Any:
            return np.broadcast_to(leaf, (len(cases), *single.shape)) if is_data(leaf) else leaf

        return jax.tree.map(broadcast_leaf, self.get_truth(cases), self.get_truth(cases[0]))


def _check_single_attacker(attacker: Any) -> Attacker:
    model = require_attacker(attacker, "study")
    if batch_shape := get_batch_shape(model):
        raise ValueError(f"Each attacker in a list or mapping must be one, not {batch_shape}.")
    if not is_nested_logit(model):
        return jax.device_get(model)
    return jax.tree.map(lambda x: x[0], _flatten_batch(attacker))


def _flatten_batch(batch: NestedLogit) -> NestedLogit:
    """With one batch axis. It is checked again, since a fit's model may hold NaN."""
    parts = (np.asarray(x, float) for x in (batch.w, batch.c, batch.gamma))
    w, c, gamma = (x.reshape(-1, x.shape[-1]) for x in parts)
    w, c = checks.check_finite("w", w), checks.check_finite("c", c)
    return NestedLogit.build_unchecked(w, c, checks.check_positive("gamma", gamma), batch.nests)


def _check_gamma_grid(grid: Any, attackers: list[Any]) -> tuple[GammaAxis, ...]:
    if grid is None:
        return ()
    if not all(map(is_nested_logit, attackers)):
        raise ValueError("gamma_grid is for a NestedLogit; give a mapping of your own attackers.")

    if isinstance(grid, Mapping) and len({attacker.nests.labels for attacker in attackers}) > 1:
        raise ValueError("The attackers' nests differ, so gamma_grid must be one list for all.")

    def check_axis(nest: int | None, gamma: Any) -> GammaAxis:
        gamma = checks.check_positive("gamma_grid", gamma)
        return GammaAxis(nest, check_unique("gamma_grid", gamma))

    if not isinstance(grid, Mapping):
        return (check_axis(None, grid),)
    return tuple(check_axis(attackers[0].nests.position(label), x) for label, x in grid.items())


def check_unique(name: str, values: Any) -> np.ndarray:
    values = np.atleast_1d(values)
    if values.ndim != 1 or not 0 < len(values) == len(np.unique(values)):
        raise ValueError(f"{name} must be a flat list of one or more values, none repeated.")
    return values


class Design(NamedTuple):
    coverage: Any
    """An array (K, N), or any pytree that custom attackers take."""
    share: Float[np.ndarray, " K"]
    counts_shape: tuple[int, ...]


class Designs(NamedTuple):
    items: list[Design]
    labels: list[str] | None
    """None if there is one design, and no dimension for it."""

    @classmethod
    def from_arguments(cls, coverage: Any, share: Any, truths: Truths) -> "Designs":
        if not isinstance(coverage, Mapping):
            return cls([_check_design(coverage, share, truths)], None)
        if not coverage:
            raise ValueError("coverage is an empty mapping; give at least one design.")
        if not isinstance(share, Mapping):
            share = dict.fromkeys(coverage, share)
        for label in share:
            checks.check_choice("design", label, coverage)
        items = [_check_design(x, share.get(label), truths) for label, x in coverage.items()]
        return cls(items, list(map(format_label, coverage)))

    def stack_levels(self) -> Levels:
        """Of (coverage, share) pairs."""
        return Levels.from_trees([(design.coverage, design.share) for design in self.items])


def _check_design(coverage: Any, share: Any, truths: Truths) -> Design:
    attackers = truths.attackers.get_representatives()
    target_counts = {model.nests.targets for model in attackers if is_nested_logit(model)}
    for target_count in target_counts:
        coverage = np.asarray(checks.check_coverage_table(coverage, target_count))
    coverage = coverage if target_counts else jax.device_get(checks.copy_as_arrays(coverage))
    shapes = {coverage.shape} if target_counts else set()
    for model, members in zip(attackers, group_by_kind(truths.attackers.kinds), strict=True):
        if not is_nested_logit(model):
            shapes.add(_get_counts_shape(model, coverage))
            if np.isnan(compute_min_probs(truths.get_batch(members), coverage)).any():
                name = type(model).__name__
                raise ValueError(f"This {name}'s log_probs holds NaN; check its parameters.")
    if len(shapes) > 1:
        raise ValueError(f"The attackers' probabilities must have one shape, not {sorted(shapes)}.")
    (counts_shape,) = shapes
    return Design(coverage, checks.check_shares(share, counts_shape[0]), counts_shape)


def _get_counts_shape(attacker: Attacker, coverage: Any) -> tuple[int, ...]:
    log_probs, name = compute_validated_log_probs(attacker, coverage), type(attacker).__name__
    # K attackers in one constructor call would give K rows too, but also for one coverage.
    first = jax.eval_shape(lambda: attacker.log_probs(jax.tree.map(lambda x: x[:1], coverage)))
    if log_probs.ndim != 2 or len(first) != 1:
        raise ValueError(
            f"study needs one {name}, whose log_probs gives a row per coverage, shape (K, N). "
            "For several attackers, give a list or mapping of them."
        )
    return log_probs.shape


def compute_min_probs(batch: Attacker, coverage: Any) -> Float[np.ndarray, " #n"]:
    """The minimum attack probability of each custom attacker in `batch`."""
    log_probs = np.asarray(compute_validated_log_probs(batch, coverage))
    return np.exp(log_probs.min((-2, -1))).reshape(-1)


def check_nests(nests: Any, target_count: int) -> Nests | Attacker | None:
    """The override of the true nests for estimators: other nests, or a family for `mle`."""
    if nests is None or isinstance(nests, Attacker):
        return nests
    if (nests := Nests.of(nests)).targets != target_count:
        raise ValueError(
            f"nests must list the nest of each of {target_count} targets, not {nests.targets}."
        )
    return nests
