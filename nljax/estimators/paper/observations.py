"""The arguments that all estimators of the paper's model share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from nljax import checks
from nljax.choice.attacker import Attacker
from nljax.choice.model import require_model
from nljax.choice.nests import Nests, check_gamma
from nljax.estimators.batches import expand_batch_rank, map_tables
from nljax.estimators.paper.identification import require_identified


class Observations(NamedTuple):
    """The data of one run, or of a batch if every array has the same number of leading axes."""

    counts: Any
    coverage: Any
    nests: Nests
    gamma: Any
    """None if γ is to be learned."""

    @classmethod
    def from_arguments(
        cls,
        caller: str,
        counts: Any,
        coverage: Any,
        nests: Any,
        gamma: Any,
        min_rank: int = 0,
        *,
        check_identified: bool = True,
    ) -> "Observations":
        """Validate the arguments. The test that `coverage` identifies the model is optional."""
        if isinstance(nests, Attacker):
            nests = require_model(nests, caller).nests
        structure = Nests.of(nests)
        coverage = checks.check_coverage_table(coverage, structure.targets)
        counts = checks.check_counts(counts, coverage.shape)
        rank = max(counts.ndim - 2, min_rank)
        if gamma is not None:
            gamma = check_gamma(gamma, nests)
            checks.broadcast_batch_shapes(counts=counts.shape[:-2], gamma=gamma.shape[:-1])
            rank = max(rank, gamma.ndim - 1)
        elif structure.lone.all():
            gamma = np.ones(structure.count)
        if check_identified:
            require_identified(coverage, structure, learn_gamma=gamma is None)
        counts, coverage = (expand_batch_rank(table, 2, rank) for table in (counts, coverage))
        gamma = None if gamma is None else expand_batch_rank(gamma, 1, rank)
        return cls(counts, coverage, structure, gamma)

    @property
    def batch_rank(self) -> int:
        return self.counts.ndim - 2

    def map_runs(self, kernel: Callable, settings: Any, *extras: Any, **hints: Any) -> Any:
        """Call `kernel(observations, settings, *extras)` on each run's slice of the batch."""
        shared, runs = (kernel, settings), (self, extras)
        return map_tables(_apply_kernel, shared, runs, self.counts.shape, **hints)

    def has_invalid_input(self) -> Bool[Array, ""]:
        """Repeat the input validation for one run, whose values may have been tracers then."""
        invalid = checks.has_invalid_counts(self.counts)
        invalid |= ~((self.coverage >= 0) & (self.coverage <= 1)).all()
        if self.gamma is None:
            return invalid
        return invalid | ~((self.gamma > 0) & (self.gamma < jnp.inf)).all()


def _apply_kernel(shared: tuple[Callable[..., Any], Any], run: tuple[Observations, Any]) -> Any:
    (kernel, settings), (data, extras) = shared, run
    gamma = None if data.gamma is None else jnp.where(data.nests.lone, 1.0, data.gamma)
    return kernel(data._replace(counts=data.counts.astype(float), gamma=gamma), settings, *extras)
