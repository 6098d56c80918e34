"""Estimator-independent limits at a study's points: ρ and the Cramér–Rao bound."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from nljax.choice.model import NestedLogit, is_nested_logit
from nljax.estimators.batches import map_tables
from nljax.estimators.paper.cramer_rao import compute_variance_bound
from nljax.montecarlo.levels import group_by_kind
from nljax.studies.cases import Design, compute_min_probs
from nljax.studies.estimation_errors import count_entries
from nljax.studies.experiment import Experiment

_CELLS_PER_BATCH = 2**22
"""Keeps the attackers of one call to tens of megabytes, however many the grid has."""


class Limits(NamedTuple):
    rho: Float[Any, "..."]
    """The minimum attack probability."""
    crlb: Float[Any, "... 3"]
    """On the scale of `mse`, for the true model. It is NaN for a custom attacker."""


def compute_limits(experiment: Experiment) -> Limits:
    """`rho` has the axes (attackers, designs, γ grid).

    `crlb` has the axes (known_gamma, attackers, designs, γ grid, samples, parameter).
    """
    truths, flags = experiment.truths, experiment.known_gamma.ravel()
    attacker_count, design_count, gamma_count, _ = experiment.shape
    rho = np.empty((design_count, attacker_count * gamma_count))
    crlb = np.full((len(flags), *rho.shape, 3), np.nan)
    for index, design in enumerate(experiment.designs.items):
        batch_size = max(_CELLS_PER_BATCH // int(np.prod(design.counts_shape)), 1)
        for kind_cases in group_by_kind(truths.kinds):
            for cases in np.split(kind_cases, range(batch_size, len(kind_cases), batch_size)):
                models = truths.get_batch(cases)
                if not is_nested_logit(models):
                    rho[index, cases] = compute_min_probs(models, design.coverage)
                    continue
                if len(cases) == 1:  # A batch of one would compile a separate program.
                    models = truths.get_batch(cases.repeat(2))
                rho[index, cases] = _compute_rho(models, design)[: len(cases)]
                for flag_index, known_gamma in enumerate(flags.tolist()):
                    bounds = _compute_mean_variances(models, design, known_gamma)
                    crlb[flag_index, index, cases] = bounds[: len(cases)]
    shape = design_count, attacker_count, gamma_count
    at_one_attack = crlb.reshape(len(flags), *shape, 1, 3).swapaxes(1, 2)
    return Limits(rho.reshape(shape).swapaxes(0, 1), at_one_attack / experiment.samples[:, None])


def _compute_rho(models: NestedLogit, design: Design) -> Float[np.ndarray, " n"]:
    shape, cells = (*models.batch, *design.counts_shape), design.coverage.size
    return np.asarray(map_tables(_compute_min_prob, design.coverage, models, shape, cells=cells))


def _compute_min_prob(coverage: Float[Array, "K N"], model: NestedLogit) -> Float[Array, ""]:
    return jnp.exp(model.log_probs(coverage).min())


def _compute_mean_variances(
    models: NestedLogit, design: Design, known_gamma: bool
) -> Float[np.ndarray, "n 3"]:
    """At one attack per coverage. The attacks are batched as a fit's are, to share its program."""
    attacks = np.tile(len(design.share) * design.share, (*models.batch, 1))
    variances = compute_variance_bound(models, design.coverage, attacks, known_gamma)
    sums = [np.einsum("nk->n", np.asarray(x)) for x in variances]
    means = np.transpose(sums) / count_entries(models.nests)
    return np.where(means > 0, means, np.nan)
