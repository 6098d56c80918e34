"""The quickest NumPy `gls` study we could write: runs last, chunks in cache, no dense solves.

It takes shortcuts that nljax does not: nests must be contiguous and of two or more targets,
no count may be zero, and γ has no bounds.
"""

import numpy as np

from tests.references.numpy_reference import build_membership, compute_probs


def invert_by_sweeps(matrix):
    """Gauss–Jordan in place, on (K, K, ...). LAPACK is several times slower on these."""
    for j in range(len(matrix)):
        pivot = 1 / matrix[j, j]
        matrix[j, j] = 1
        matrix[j] *= pivot
        for i in range(len(matrix)):
            if i != j:
                factor = matrix[i, j].copy()
                matrix[i, j] = 0
                matrix[i] -= factor * matrix[j]
    return matrix


def multiply_vector(matrix, vector):
    return np.einsum("ij...,j...->i...", matrix, vector)


def sum_products(a, b):
    return np.einsum("k...,k...->...", a, b)


def fit_gls(counts, x, nests, gamma=None):
    n = np.ascontiguousarray(np.moveaxis(counts, 0, -1), dtype=float)  # (K, N, runs)
    x, by_nest, k = x[..., None], build_membership(nests).T, len(x)
    diagonal = np.arange(k), np.arange(k)

    # Each nest's own shares give its inclusive values, and their covariance.
    weight, logs = by_nest @ n, np.log(n)
    level_inverse = 1 / n.sum(0)
    mean_x = sum_products(n, x) * level_inverse
    moment = n * (x - mean_x)
    slope_inverse = 1 / sum_products(moment, x)
    slope, level = sum_products(moment, logs) * slope_inverse, sum_products(n, logs) * level_inverse
    residual = by_nest @ (n * (level - logs) + moment * slope)
    inner, a, b = np.empty((k, *weight.shape)), n * level_inverse, moment * slope_inverse
    for i, j in zip(*np.triu_indices(k)):
        inner[i, j] = inner[j, i] = -(by_nest @ (a[i] * n[j] + b[i] * moment[j]))
    inner += weight * (weight / weight.sum(0))[:, None]
    inner[diagonal] += weight
    covariance, log_nest = invert_by_sweeps(inner), np.log(weight)
    effect = multiply_vector(covariance, residual)
    inclusive = effect + log_nest

    # The nests' shares then give k and μ, and correct the inclusive values.
    mu = np.full((len(by_nest), 1), 0.5) if gamma is None else 1 / gamma[:, None]
    correction = 0
    for _ in range(2 if gamma is None else 1):
        noise = mu**2 * covariance
        noise[diagonal] += (1 - mu**2) / weight
        precision, gap = invert_by_sweeps(noise), log_nest - mu * inclusive
        by_one = precision.sum(0)
        share = by_one / by_one.sum(0)
        precision -= by_one * share[:, None]
        if gamma is None:
            column = inclusive + correction
            by_mu = multiply_vector(precision, column)
            mu_share = by_mu / sum_products(by_mu, column)
            precision -= by_mu * mu_share[:, None]
        total = precision.sum(2) + weight.sum((0, 1)) / k
        gap -= multiply_vector(invert_by_sweeps(total), multiply_vector(precision, gap).sum(1))[
            :, None
        ]
        force = mu * multiply_vector(precision, gap)
        adaptation = multiply_vector(covariance, force)
        correction = adaptation - force / weight
        if gamma is None:
            step = sum_products(mu_share, gap)
            mu, gap = mu + step, gap - step * column
    moved = (effect + adaptation)[:, nests]
    slope += sum_products(b, moved)
    offset = level + sum_products(a, moved) - slope * mean_x
    c = mu[nests] * offset + sum_products(share, gap)[nests]
    return (mu[nests] * slope).T, (c - c[-1]).T, (1 / mu).T


def run_study(seed, x, w, c, gamma, nests, samples, runs, known_gamma=False):
    """Mean squared error of (w, c, gamma)."""
    rng, shares = np.random.default_rng(seed), compute_probs(x, w, c, gamma, nests)
    truth, total, chunk = (w, c - c[-1], gamma), np.zeros(3), max(128, 2**15 // x.size)
    for start in range(0, runs, chunk):
        counts = rng.multinomial(samples, shares, size=(min(chunk, runs - start), len(x)))
        fit = fit_gls(counts, x, nests, gamma if known_gamma else None)
        total += [((a - b) ** 2).mean(1).mean() * len(counts) for a, b in zip(fit, truth)]
    return total / runs
