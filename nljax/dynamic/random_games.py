"""Random games, as in the paper's experiments."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from nljax import checks
from nljax._backend.compilation import cached_jit
from nljax._backend.special import normal_quantile
from nljax.dynamic.game import Game, require_size
from nljax.sampling.uniform import create_stream, sample_uniform


def random_game(
    key: PRNGKeyArray,
    layers: Sequence[int] = (1, 2, 4, 8, 16),
    leader_actions: int = 4,
    follower_actions: int = 4,
    features: int = 4,
) -> tuple[Game, Float[Array, " p"]]:
    """Rewards and features uniform on [0, 1], flat Dirichlet transitions, and θ on the sphere."""
    checks.check_key(key)
    sizes = tuple(checks.check_count("layers", size) for size in np.ravel(layers))
    n = checks.check_count("leader_actions", leader_actions)
    m = checks.check_count("follower_actions", follower_actions)
    p = checks.check_count("features", features)
    require_size(sizes, n, m, p)
    return _sample_game(key, sizes, n, m, p)


@cached_jit(passes=lambda key, layers, n, m, p: sum(layers) * max(layers) * n * m)
def _sample_game(
    key: PRNGKeyArray, layers: tuple[int, ...], n: int, m: int, p: int
) -> tuple[Game, Array]:
    shapes = [(size, n, m, next_size) for size, next_size in itertools.pairwise(layers)]
    shapes += [(n, m, p), (p,), *((size, n, m) for size in layers)]
    ends = np.cumsum([np.prod(shape) for shape in shapes])
    draws = jnp.split(sample_uniform(create_stream(key), jnp.arange(ends[-1])), ends[:-1])
    draws = [draw.reshape(shape) for draw, shape in zip(draws, shapes, strict=True)]
    *transition, features, theta = draws[: len(layers) + 1]
    transition = [jnp.log(u) / jnp.log(u).sum(-1, keepdims=True) for u in transition]
    theta = normal_quantile(theta)
    return Game(draws[len(layers) + 1 :], transition, features), theta / jnp.linalg.norm(theta)
