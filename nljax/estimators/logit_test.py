"""The likelihood-ratio test of a nested logit against the multinomial logit (every γ = 1)."""

from scipy.special import chdtrc, chdtri

_ZERO_TOLERANCE = 1e-6
"""A smaller statistic is 0 to within the convergence tolerance of the two searches."""


def compute_p_value(statistic: float, df: int, one_sided: bool) -> float:
    """The tail of χ²(df). If 1 is a bound on γ, it is that of ½χ²(df − 1) + ½χ²(df).

    That mixture is exact for one γ, and conservative for more.
    """
    tails = (chdtrc(q, statistic) if q else 0.0 for q in (df, df - one_sided))
    return float(sum(tails)) / 2 if statistic > _ZERO_TOLERANCE else 1.0


def compute_critical_value(size: float, df: int, one_sided: bool) -> float:
    """The statistic whose p-value is `size`."""
    from scipy.optimize import brentq  # Lazy, or it would add 0.2 s to every table fit.

    high = 2 * chdtri(df, size)
    root = brentq(lambda statistic: compute_p_value(statistic, df, one_sided) - size, 0, high)
    return float(root)  # pyright: ignore[reportArgumentType]
