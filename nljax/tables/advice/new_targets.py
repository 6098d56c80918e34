"""Posterior draws for targets that the log does not have: each takes its nest's prior."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nljax.choice.model import NestedLogit
from nljax.choice.tree import Tree
from nljax.estimators.pooling.hierarchy import LEVEL_PRIOR
from nljax.tables.fitting.draws import Draws


class TargetSpreads(NamedTuple):
    """The prior standard deviations of a target's γw and γc around its nest's."""

    slope: float
    constant: float


def append_targets(
    attackers: NestedLogit, draws: Draws, spreads: TargetSpreads, nests: Mapping[str, str | None]
) -> NestedLogit:
    """`nests` maps each new target to one of the attackers' nests; None for a singleton nest."""
    assert draws.mean_slope is not None
    assert draws.nest_constant is not None
    labels, is_singleton = list(attackers.nests.labels), attackers.nests.lone
    rng = np.random.default_rng(0)  # A saved fit must always give the same advice.
    slope_noise, constant_noise, level_noise = rng.normal(size=(3, len(draws.gamma), len(nests)))

    # Singleton nests share one level. If the log has none, that level is drawn from its prior.
    if is_singleton.any():
        singleton_constant = draws.nest_constant[:, is_singleton][:, :1]
    else:
        level = LEVEL_PRIOR.deviation * bool(spreads.constant) * level_noise[:, :1]
        singleton_constant = draws.nest_constant.mean(1, keepdims=True) + level
    indices = [len(labels) if nest is None else labels.index(nest) for nest in nests.values()]
    gamma = np.hstack([attackers.gamma, np.ones_like(singleton_constant)])
    w = draws.mean_slope + spreads.slope * slope_noise / gamma[:, indices]
    c = np.hstack([draws.nest_constant, singleton_constant])[:, indices]
    c = c + spreads.constant * constant_noise / gamma[:, indices]

    # An integer label cannot collide with a nest's name.
    new_nests = (index if nest is None else nest for index, nest in enumerate(nests.values()))
    tree = Tree.from_parents([*(labels[nest] for nest in attackers.nests.index), *new_nests], {})
    gamma = gamma[:, np.minimum(np.arange(tree.count), len(labels))]
    w, c = np.hstack([attackers.w, w]), np.hstack([attackers.c, c])
    return NestedLogit.build_unchecked(w, c, gamma, tree.to_nests())
