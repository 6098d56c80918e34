"""The labelled covariance of a pooled fit's coefficients and γ."""

import numpy as np
import pandas as pd

from nljax._backend.device import require_memory
from nljax.tables.fitting.draws import SAMPLE_SIZE, Draws

GAMMA_PREFIX = "gamma:"


def compute_posterior_covariance(
    draws: Draws, utility: pd.DataFrame, coefficients: pd.DataFrame, gamma: pd.DataFrame
) -> pd.DataFrame:
    """The correlations are those of the retained draws, and the variances those of all draws."""
    is_estimated = gamma.estimated.to_numpy(bool)
    stderr = pd.concat([coefficients.stderr, gamma.stderr[is_estimated].add_prefix(GAMMA_PREFIX)])
    request = f"The covariance of {len(stderr):,} parameters"
    require_memory(request, 3 * len(stderr) ** 2, "use the fit's draws", host=True)
    by_name = {}
    for feature, values in zip(utility.columns, draws.utility, strict=True):
        values = np.broadcast_to(values, (len(values), len(utility)))[:SAMPLE_SIZE]
        by_name[feature] = values[:, 0]
        by_name |= {f"{feature}:{k}": v for k, v in zip(utility.index, values.T, strict=True)}
    sample = [*map(by_name.get, coefficients.index), *draws.gamma[:SAMPLE_SIZE, is_estimated].T]
    return pd.DataFrame(np.corrcoef(sample) * np.outer(stderr, stderr), stderr.index, stderr.index)
