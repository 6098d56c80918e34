"""The regret bound of Theorem 1 in Lauffer and others (2023)."""

from __future__ import annotations

from typing import Annotated

import jax.numpy as jnp
from jaxtyping import Array, Float

from nljax import checks
from nljax.checks import Numbers
from nljax.dynamic.game import Game


def regret_bound(
    game: Game, episodes: Annotated[Numbers, "..."], *, d: float | int, delta: float = 0.05
) -> Float[Array, "..."]:
    """The regret summed over T episodes that is exceeded with probability at most `delta`:

        T^(1 − 1/p)·(d·√(mn)·(1 + √(nH))·H + H) + H·√(T/2·ln(1/δ))

    for rewards in [0, 1]. The paper does not give the constant `d`, so only the shape is known.
    """
    t, constant = checks.check_positive("episodes", episodes), checks.check_scalar("d", d)
    probability = checks.check_probability("delta", delta)
    (n, m, p), h = game.features.shape[-3:], len(game.layers)
    learning = constant * (m * n) ** 0.5 * (1 + (n * h) ** 0.5) * h + h
    return t ** (1 - 1 / p) * learning + h * jnp.sqrt(t / 2 * -jnp.log(probability))
