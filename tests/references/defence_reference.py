"""Random security games, and their best coverage by SciPy's SLSQP."""

import numpy as np
from scipy.optimize import minimize

import nljax as nl


def sample_game(seed, targets, mixed, nests=None):
    """Nests of about ten, γ from 1 to 6, and a budget of a fifth of the targets."""
    rng = np.random.default_rng(seed)
    nests = nests or max(targets // 10, 2)
    w = rng.uniform(-5, 4 if mixed else -0.5, targets)
    model = nl.NestedLogit(
        w, rng.normal(size=targets), rng.uniform(1, 6, nests), np.arange(targets) % nests
    )
    return model, rng.uniform(1, 10, targets), rng.uniform(-10, -1, targets), targets / 5


def solve_with_slsqp(model, reward, penalty, budget, starts):
    """The best value from random starts, with an analytic gradient."""
    w, c, gamma, nests = map(np.array, (model.w, model.c, model.gamma, model.nests.index))
    gain, target_gamma, rng = reward - penalty, gamma[nests], np.random.default_rng(0)

    def compute_loss(x):
        y, payoff = np.exp(target_gamma * (w * x + c)), penalty + gain * x
        sums = np.bincount(nests, y)
        by_nest, shares = np.bincount(nests, y * payoff) / sums, sums ** (1 / gamma)
        shares /= shares.sum()
        value, mean = shares @ by_nest, by_nest[nests]
        return -value, -(shares / sums)[nests] * y * (
            gain + w * (target_gamma * (payoff - mean) + mean - value)
        )

    limit = {"type": "ineq", "fun": lambda x: budget - x.sum(), "jac": lambda x: -np.ones_like(x)}
    options = {"jac": True, "method": "SLSQP", "bounds": [(0, 1)] * len(w), "constraints": limit}
    points = np.minimum(budget * rng.dirichlet(np.ones(len(w)), starts), 1)
    results = (minimize(compute_loss, x, **options, options={"maxiter": 500}) for x in points)
    return max((-f.fun for f in results if f.x.sum() <= budget + 1e-9), default=-np.inf)
