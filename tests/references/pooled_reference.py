"""The pooled attacker in NumPy, and the made-up logs that it is judged on.

K periods, N targets, G nests. Coverage lies in 0 to 1. Right answers, and the baseline for speed.
"""

import numpy as np
from scipy import sparse
from scipy.linalg import cho_factor, cho_solve, solve_triangular

SPREAD = 1.5  # The scale of the half-normal priors on the two spreads.


def compute_choice(w, c, gamma, nests, x):
    """Log-probabilities within nests (..., N), and of nests (..., G)."""
    member = np.eye(len(gamma))[nests]
    v = gamma[nests] * (w * x + c)
    peak = np.stack([v[..., nests == g].max(-1) for g in range(len(gamma))], -1)
    inclusive = peak + np.log(np.exp(v - peak[..., nests]) @ member)
    value = inclusive / gamma
    return v - inclusive[..., nests], value - np.logaddexp.reduce(value, -1)[..., None]


def compute_probs(w, c, gamma, nests, x):
    within, between = compute_choice(w, c, gamma, nests, x)
    return np.exp(within + between[..., nests])


class Pooled:
    """Parameters: the mean slope, b, then k and eta by nest, then z and alpha by target."""

    def __init__(self, counts, coverage, nests):
        self.y, self.x, self.nests = np.asarray(counts, float), np.asarray(coverage, float), nests
        n, g = len(nests), nests.max() + 1
        self.attacks = self.y.sum(1)
        self.usual = np.average(self.x, 0, self.attacks + 1e-9)
        self.k, self.eta, self.z, self.alpha = np.split(
            2 + np.arange(2 * (g + n)), [g, 2 * g, 2 * g + n]
        )
        self.mean = np.r_[-2, 0, np.zeros(g), np.full(g, -0.3), np.zeros(2 * n)]
        self.sd = np.r_[3, 5, np.ones(g), np.full(g, 1.1), np.ones(2 * n)]
        self.mode, self.dispersion = self.mean.copy(), 1.0

    def attacker(self, theta):
        """w, c and gamma; theta may have leading axes."""
        gamma = 1 + np.exp(theta[..., self.eta])
        target_gamma = gamma[..., self.nests]
        w = theta[..., :1] + theta[..., self.z] / target_gamma
        level = theta[..., self.k[self.nests]] + theta[..., self.alpha] / target_gamma
        return w, level + theta[..., 1:2] * (self.usual - self.usual.mean()) - w * self.usual, gamma

    def log_posterior(self, theta):
        within, between = compute_choice(*self.attacker(theta), self.nests, self.x)
        likelihood = (self.y * (within + between[:, self.nests])).sum() / self.dispersion
        return likelihood - (((theta - self.mean) / self.sd) ** 2).sum() / 2

    def linearize(self, theta):
        """The likelihood's gradient and Fisher information, and the fitted shares."""
        nests, (periods, n), groups = self.nests, self.x.shape, len(self.k)
        w, c, gamma = self.attacker(theta)
        within, between = compute_choice(w, c, gamma, nests, self.x)
        target_gamma, d, shares = (
            gamma[nests],
            self.x - self.usual,
            np.exp(within + between[:, nests]),
        )
        by_mu = theta[self.z] * d + theta[self.alpha] - within
        entries = [
            (0, d),
            (1, self.usual - self.usual.mean()),
            (self.k[nests], 1.0),
            (self.z, d / target_gamma),
            (self.alpha, 1 / target_gamma),
            (self.eta[nests], by_mu * (1 - target_gamma) / target_gamma**2),
        ]
        columns, values = (
            np.stack([np.broadcast_to(e[i], d.shape).ravel() for e in entries]) for i in (0, 1)
        )
        cells = np.arange(d.size)
        J = sparse.csr_array((values.ravel(), (np.tile(cells, len(entries)), columns.ravel())))
        nest_of_cell = (np.arange(periods)[:, None] * groups + nests).ravel()
        by_nest = sparse.csr_array((np.exp(within).ravel(), (nest_of_cell, cells))) @ J
        overall = (sparse.csr_array((shares.ravel(), (cells // n, cells))) @ J).toarray()

        def outer(rows, weights):
            return (rows.T @ rows.multiply(weights.reshape(-1, 1))).toarray()

        m = self.attacks[:, None]
        information = (
            outer(J, m * shares * target_gamma**2)
            - outer(by_nest, m * np.exp(between) * (gamma**2 - 1))
            - overall.T @ (m * overall)
        )
        nest_counts = self.y @ np.eye(groups)[nests]
        gradient = (
            J.T @ (self.y * target_gamma).ravel()
            - by_nest.T @ (nest_counts * (gamma - 1)).ravel()
            - overall.T @ self.attacks
        )
        return gradient / self.dispersion, information / self.dispersion, shares

    def fit(self, steps=60):
        for step in range(steps):
            gradient, information, shares = self.linearize(self.mode)
            gradient -= (self.mode - self.mean) / self.sd**2
            self.precision = information + np.diag(self.sd**-2.0)
            self.covariance = cho_solve(cho_factor(self.precision), np.eye(len(self.mode)))
            move, current, length = self.covariance @ gradient, self.log_posterior(self.mode), 1.0
            while (
                length > 1e-4
                and not self.log_posterior(self.mode + length * move) >= current - 1e-9
            ):
                length /= 2
            self.mode = self.mode + length * move
            if step > 1 and self._rescale(shares) < 0.01 and gradient @ move < 1e-4:
                break
        self.steps = step + 1
        return self

    def _rescale(self, shares):
        """Update the two spreads and the dispersion; return the largest change in their logs."""
        before = np.r_[self.sd, self.dispersion]
        determined = 1 - self.covariance.diagonal() / self.sd**2
        for part in (self.z, self.alpha):
            squares, b = (self.mode[part] ** 2).sum(), SPREAD**2 * (determined[part].sum() - 1) / 2
            self.sd[part] = np.sqrt(np.sqrt(b**2 + SPREAD**2 * squares) - b)
        expected, free = (
            self.attacks[:, None] * shares,
            (self.attacks > 0).sum() * (self.x.shape[1] - 1),
        )
        left = free - determined.sum()
        if left > 20:
            excess = ((self.y - expected) ** 2).sum() / (expected * (1 - shares)).sum()
            self.dispersion = max(1.0, excess * free / left)
        return np.abs(np.log(np.r_[self.sd, self.dispersion] / before)).max()

    def draws(self, rng, number):
        """Plausible attackers, in mirrored pairs."""
        noise = rng.normal(size=(len(self.mode), (number + 1) // 2))
        shifts = solve_triangular(
            np.linalg.cholesky(self.precision).T, np.c_[noise, -noise][:, :number]
        )
        return self.attacker(self.mode + shifts.T)

    def deterred_draws(self, rng, number):
        """Those whom cover repels on average. None if the log all but rules them out."""
        if self.mode[0] > 1.645 * np.sqrt(self.covariance[0, 0]):
            return None
        w, c, gamma = self.draws(rng, 40 * number)
        kept = rng.permutation(np.flatnonzero(w.mean(1) < 0))[:number]
        return w[kept], c[kept], gamma[kept]


def allocate_budget(weights, budget):
    """Coverage in proportion to the weights, at most 1 each, that sums to the budget."""
    x = weights / weights.sum(-1, keepdims=True) * budget
    for _ in range(30):
        x = np.minimum(x, 1)
        room = (x < 1) * x
        x = x + room * (budget - x.sum(-1, keepdims=True)) / room.sum(-1, keepdims=True)
    return np.minimum(x, 1)


def sample_scarce_log(rng, attacks, targets=30, nests=5, periods=52, steady=False):
    """A hidden attacker, a log of it, and payoffs. Patrols favour attractive targets."""
    nest, budget = np.arange(targets) % nests, targets / 5
    w = -np.exp(rng.normal(np.log(rng.uniform(1.5, 4)), rng.uniform(0.1, 0.5), targets))
    c = rng.normal(0, rng.uniform(0.3, 0.8), targets) + rng.normal(0, 0.4, nests)[nest]
    truth = dict(w=w, c=c, gamma=rng.uniform(1, 3, nests), nests=nest)
    coverage = allocate_budget(
        rng.gamma(100 if steady else 2, 1, (periods, targets)) * np.exp(c), budget
    )
    per_period = rng.multinomial(attacks, np.full(periods, 1 / periods))
    counts = rng.multinomial(per_period, compute_probs(**truth, x=coverage))
    stakes = dict(
        reward=rng.uniform(0, 3, targets), penalty=-rng.uniform(1, 10, targets), budget=budget
    )
    return truth, coverage, counts, stakes


def compute_value(truth, stakes, x):
    return (compute_probs(**truth, x=x) * (x * stakes["reward"] + (1 - x) * stakes["penalty"])).sum(
        -1
    )
