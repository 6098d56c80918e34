"""The optimal policy against a known follower, and policy evaluation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from nljax._backend.compilation import cached_jit
from nljax.checks import Numbers
from nljax.dynamic import follower, quantal
from nljax.dynamic.backups import compute_reply_values, make_layer_solver
from nljax.dynamic.follower import Quantal
from nljax.dynamic.game import Game, Policy, flatten_policy, require_single_game
from nljax.numerics.implicit import forbid_derivatives


class Solution(NamedTuple):
    """A policy with its value and the follower's replies."""

    policy: Policy
    value: Float[Array, ""]
    """The expected reward of an episode."""
    reply: tuple[Int[Array, "_"], ...]
    """For each layer, the follower's reply in each state: a `Quantal` one's likeliest."""


def solve(game: Game, theta: Annotated[Numbers, " p"] | Quantal) -> Solution:
    """The leader's optimal policy when θ is known: the strong Stackelberg equilibrium.

    Against a `Quantal` follower it is the best local optimum of a multistart search.

    Examples:
        >>> game = Game([[[[2, 4], [1, 3]]]], [], features=[[[1], [0]], [[0], [1]]])
        >>> solution = solve(game, [1])
        >>> solution.policy[0].tolist(), float(solution.value)
        ([[0.5, 0.5]], 3.5)
    """
    theta = follower.check_follower(theta, require_single_game(game).features)
    return (_solve_quantal if isinstance(theta, Quantal) else _solve_rational)(game, theta)


def evaluate(
    game: Game, theta: Annotated[Numbers, " p"] | Quantal, policy: Sequence[Any]
) -> Solution:
    """A policy's exact value against the follower, and the follower's replies."""
    theta = follower.check_follower(theta, require_single_game(game).features)
    return _build_solution(game, theta, flatten_policy(game, policy))


@cached_jit(passes=64)
def _solve_rational(game: Game, theta: Float[Array, " p"]) -> Solution:
    value, strategy, reply = _find_equilibrium((game, theta))
    validity = _compute_validity_factor(game, theta)
    return Solution(game.by_layer(validity * strategy), validity * value, game.by_layer(reply))


def _compute_validity_factor(game: Game, theta: Float[Array, " p"]) -> Float[Array, ""]:
    """NaN if `check_follower` would reject the concrete values, and otherwise 1.

    As a factor, it makes derivatives NaN too.
    """
    is_valid = theta.any() & ~follower.find_unresolved_gaps(game.features, theta).any()
    return jnp.where(is_valid, 1.0, jnp.nan)


@eqx.filter_custom_jvp
def _find_equilibrium(
    problem: tuple[Game, Array],
) -> tuple[Float[Array, ""], Float[Array, "S n"], Int[Array, " S"]]:
    game, theta = problem
    gaps = follower.compute_gaps(game.features, theta)
    solve_layer = make_layer_solver(game, gaps[..., None], jnp.zeros(1))
    value, decisions = game.backward(solve_layer, game.allowed)
    return jnp.where(jnp.isnan(gaps).any(), jnp.nan, value), decisions.strategy, decisions.reply


@_find_equilibrium.def_jvp
def _find_equilibrium_jvp(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    """Locally the replies and active constraints are constant, and they determine the policy."""
    value, strategy, reply = _find_equilibrium(*primals)

    def evaluate_layer(q: Array, x: Array, reply: Array) -> tuple[Array, tuple[()]]:
        return (x * q[jnp.arange(len(q)), :, reply]).sum(1), ()

    def evaluate_active_set(problem: tuple[Game, Array]) -> tuple[Array, Array]:
        game, theta = problem
        rows = follower.compute_gaps(game.features, theta).transpose(1, 2, 0)[reply]
        x = jax.vmap(_project_onto_active_set)(rows, lax.stop_gradient(strategy))
        return game.backward(evaluate_layer, x, reply)[0], x

    _, (value_tangent, strategy_tangent) = eqx.filter_jvp(evaluate_active_set, primals, tangents)
    if strategy_tangent is None:
        strategy_tangent = jnp.zeros_like(strategy)
    return (value, strategy, reply), (value_tangent, strategy_tangent, None)


def _project_onto_active_set(
    rows: Float[Array, "m n"], x: Float[Array, " n"]
) -> Float[Array, " n"]:
    """The vertex x of {x ≥ 0, Σx = 1, rows·x ≥ 0}, as a differentiable function of `rows`."""
    support, is_active = x > follower.FEASIBILITY_TOLERANCE, rows @ x < follower.TIE_TOLERANCE
    matrix = jnp.where(is_active[:, None] & support, rows, 0)
    inverse = jnp.linalg.pinv(jnp.vstack([matrix, support]), rtol=follower.FEASIBILITY_TOLERANCE)
    return x - inverse[:, :-1] @ (matrix @ x)


@cached_jit(passes=2**12)
def _solve_quantal(game: Game, theta: Quantal) -> Solution:
    hint = "differentiate evaluate at its policy, which gives the optimal value's derivative"
    game, theta = forbid_derivatives(f"solve has no derivative here; {hint}.", (game, theta))
    return _build_solution(game, theta, quantal.optimize_policy(game, theta.logits(game.features)))


@cached_jit()
def _build_solution(game: Game, theta: Any, strategy: Float[Array, "S n"]) -> Solution:
    value, reply_probs = evaluate_policy(game, theta, strategy)
    if not isinstance(theta, Quantal):
        value *= _compute_validity_factor(game, theta)
    return Solution(game.by_layer(strategy), value, game.by_layer(reply_probs.argmax(1)))


def evaluate_policy(
    game: Game, theta: Any, strategy: Float[Array, "S n"]
) -> tuple[Float[Array, ""], Float[Array, "S m"]]:
    """A policy's value against θ or a `Quantal`, and each state's reply probabilities."""
    if isinstance(theta, Quantal):
        return quantal.evaluate_policy(game, theta.logits(game.features), strategy)
    # Ties go to the reply with the highest reward plus continuation value.
    gaps = follower.compute_gaps(game.features, theta)
    value, values = compute_reply_values(game, gaps, strategy)
    reply_probs = jax.nn.one_hot(values.argmax(1), values.shape[1])
    return jnp.where(jnp.isnan(strategy).any(), jnp.nan, value), reply_probs
