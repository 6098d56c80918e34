"""The coverages, and their shares of the attacks, from which an attacker is learned fastest."""

from __future__ import annotations

import math
from typing import Annotated, Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from nljax import checks
from nljax._backend.device import require_memory
from nljax.checks import Numbers
from nljax.choice.model import NestedLogit, require_model
from nljax.choice.nests import Nests
from nljax.estimators.batches import count_cells_per_run
from nljax.estimators.paper.identification import require_identified
from nljax.numerics.budget import Limits
from nljax.planning.descent import Criterion, optimize_design

_PRIOR_SAMPLE_COUNT = 16
_ARRAYS_PER_GRADIENT = 150
_LOSS_WEIGHTS = {"all": (1.0, 1.0, 1.0), "utility": (1.0, 1.0, 0.0), "gamma": (0.0, 0.0, 1.0)}


class Design(NamedTuple):
    coverage: Float[Array, "K N"]
    share: Float[Array, " K"]
    """Of all attacks."""
    trace: Float[Array, ""]
    """The summed Cramér–Rao bounds at one attack per coverage; of a batch, their geometric mean."""


def design(
    model: NestedLogit | None = None,
    coverages: int = 3,
    budget: Annotated[Numbers, ""] = 1.0,
    *,
    nests: Nests | Numbers | None = None,
    lower: Annotated[Numbers, "#N"] = 0.0,
    upper: Annotated[Numbers, "#N"] = 1.0,
    equal_shares: bool = False,
    known_gamma: bool = False,
    parameter: Literal["all", "utility", "gamma"] | str = "all",
    starts: int | None = None,
    seed: int = 0,
) -> Design:
    """Minimise the summed Cramér–Rao variances of w, c and γ, from many starts at once.

    `model` is one attacker or a batch of candidates, in which failed fits are ignored. With no
    model, pass `nests`, and a fixed sample from a prior is used. Each coverage sums to at most
    `budget`, within `lower` and `upper`. `parameter` restricts the sum to w and c, or to γ.
    `starts` is 64 for small problems and falls to 4 for large ones.

    Examples:
        >>> import nljax as nl
        >>> bool(nl.design(nl.examples.two_by_two()[0], equal_shares=True).trace < 260)
        True
    """
    if (model is None) == (nests is None):
        raise ValueError("design needs either a model or, if the attacker is unknown, its nests.")
    if model is None:
        model = sample_prior_attackers(Nests.of(nests))
    model = require_model(model, "design")
    checks.check_choice("parameter", parameter, _LOSS_WEIGHTS)
    if parameter == "gamma" and (known_gamma or model.nests.lone.all()):
        raise ValueError("There is no gamma to learn; choose another parameter.")
    size = checks.check_count("coverages", coverages, minimum=3, maximum=64), model.nests.targets
    limits = Limits.from_arguments(checks.check_scalar("budget", budget), lower, upper, size[1])
    if checks.is_concrete(limits):
        ranges = np.minimum(limits.high - limits.low, limits.budget - limits.low.sum())
        if ranges.min() < 1e-9:
            raise ValueError(
                f"budget, lower and upper fix the coverage of target {ranges.argmin()}, so its w "
                "cannot be learned; widen them."
            )
    require_identified(np.random.default_rng(0).random(size), model.nests, not known_gamma)
    if starts is None:
        starts = int(np.clip(2**13 // (model.w.size * size[0]), 4, 64))
    key = jax.random.key(checks.check_seed("seed", seed))
    shape = checks.check_count("starts", starts, maximum=10**4), *size
    attacker_count = math.prod(model.batch)
    require_memory(
        f"A design for {attacker_count:,} attackers from {starts:,} starts",
        _ARRAYS_PER_GRADIENT * attacker_count * starts * count_cells_per_run(size),
        "use fewer attackers, starts or coverages",
    )
    criterion = Criterion(*map(np.array, (_LOSS_WEIGHTS[parameter], known_gamma, equal_shares)))
    result = Design(*optimize_design(key, model, limits, criterion, shape))
    if checks.is_concrete(result) and not math.isfinite(result.trace):
        raise ValueError(
            "No coverages within the limits identify this attacker, as when they can barely vary "
            "or every w is 0; widen the limits, give gamma as known, or design for the nests alone."
        )
    return result


def sample_prior_attackers(nests: Nests | Numbers) -> NestedLogit:
    """A fixed sample from a weak prior: w ~ N(−1, 2²), c ~ N(0, ½²), γ ~ U(1, 3)."""
    nests, rng = Nests.of(nests), np.random.default_rng(0)
    w, c = rng.normal([[[-1]], [[0]]], [[[2]], [[0.5]]], (2, _PRIOR_SAMPLE_COUNT, nests.targets))
    return NestedLogit(w, c, rng.uniform(1, 3, (_PRIOR_SAMPLE_COUNT, nests.count)), nests)
