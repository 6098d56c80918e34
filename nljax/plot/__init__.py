"""Each function draws on `axes`, or on a new figure by default, and returns the figure."""

from nljax.plot.budget import budget
from nljax.plot.convergence import convergence
from nljax.plot.coverage import coverage
from nljax.plot.estimates import estimates
from nljax.plot.gamma_sweep import gamma_sweep
from nljax.plot.intervals import intervals
from nljax.plot.per_step import rationality, regret, reward
from nljax.plot.shares import shares

__all__ = [
    "budget",
    "convergence",
    "coverage",
    "estimates",
    "gamma_sweep",
    "intervals",
    "rationality",
    "regret",
    "reward",
    "shares",
]
