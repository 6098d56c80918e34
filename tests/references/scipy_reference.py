"""The maximum-likelihood fit as a careful SciPy user would write it.

It has every advantage that nljax's has: an analytic gradient, the parameters that are smooth in
μ = 1/γ, standardised coverages, and a loss that is measured from the perfect fit.
"""

import numpy as np
from scipy.optimize import minimize
from scipy.special import xlogy

from tests.references.numpy_reference import build_membership, compute_probs


def compute_deviance(counts, x, w, c, gamma, nests):
    """How far a model's log-likelihood is below that of the observed shares."""
    expected = counts.sum(1, keepdims=True) * compute_probs(x, w, c, gamma, nests)
    return xlogy(counts, counts / np.maximum(expected, 1e-300)).sum()


def compute_loss_and_gradient(theta, counts, x, nests, member, nest_counts, samples, perfect):
    n, g = member.shape
    slope, offset, constant, mu = theta[:n], theta[n : 2 * n], theta[2 * n : -g], theta[-g:]
    scaled = slope * x + offset
    top = scaled.max()
    weight = np.exp(scaled - top)
    total = weight @ member + 1e-300
    inclusive = np.log(total) + top
    value = constant + mu * inclusive
    log_nest = value - np.logaddexp.reduce(value, axis=1, keepdims=True)
    loss = (counts * (perfect - scaled - (log_nest - inclusive)[:, nests])).sum()
    surplus = nest_counts - samples * np.exp(log_nest)
    by_utility = counts - weight * ((nest_counts - mu * surplus) / total)[:, nests]
    score = np.concatenate([by_utility * x, by_utility, surplus, surplus * inclusive], axis=1)
    return loss, -score.sum(0)


def fit_mle(counts, x, nests, mu_starts, mu_bounds=(0.01, 1.0), ftol=1e-12):
    """The least shortfall that L-BFGS-B finds from each row of `mu_starts`.

    The bounds are one pair, or one for each nest.
    """
    member, samples = build_membership(nests), counts.sum(1, keepdims=True)
    n, g = member.shape
    perfect = np.log(np.maximum(counts, 1e-300) / samples)
    data = counts, (x - x.mean(0)) / x.std(0), nests, member, counts @ member, samples, perfect
    attacks = counts.sum(0) + 0.5
    start = np.r_[
        np.zeros(n), np.log(attacks / (attacks @ member)[nests]), np.log(attacks @ member)
    ]
    settings = {
        "jac": True,
        "method": "L-BFGS-B",
        "bounds": [(None, None)] * (2 * n + g) + np.broadcast_to(mu_bounds, (g, 2)).tolist(),
        "options": {"ftol": ftol, "gtol": 0, "maxiter": 10_000, "maxcor": 20},
    }
    return min(
        minimize(compute_loss_and_gradient, np.r_[start, mu], data, **settings).fun
        for mu in mu_starts
    )
