"""Layered games: the leader's rewards and transitions, and the follower's features."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from nljax import checks
from nljax._backend.device import materialize_on_gpu
from nljax.checks import Checked, Numbers

MAX_ACTIONS = MAX_FEATURES = 32
MAX_STATES = 10_000
MAX_TRANSITIONS = 2**27
MAX_STAGES = 32
_SUM_TOLERANCE = 1e-6

Policy = tuple[Float[Array, "_ n"], ...]
"""For each layer, a mixed strategy in each state."""


class Stage(NamedTuple):
    """Consecutive layers of one shape, which compile as one loop."""

    reward: Float[Array, "L S n m"]
    transition: Float[Array, "L S n m next"]


class Game(eqx.Module):
    """In state s the leader commits to a mix of n actions, and the follower picks one of m replies.

    With action a and reply b the leader gets `reward[h][s, a, b]`, and play moves to the next
    layer by `transition[h][s, a, b]`. The follower maximises the expected `features[a, b] @ θ`,
    and breaks ties in the leader's favour. Play starts in the first layer's state 0.

    `available[h][s, a]` says whether the leader may take action a in that state; by default all
    may. The rewards and transitions of a forbidden action are ignored, and may be anything.
    """

    stages: tuple[Stage, ...]
    features: Float[Array, "*batch n m p"]
    allowed: Bool[Array, "*batch S n"] | None
    """`available` with all states on one axis; None if it was omitted."""

    def __init__(
        self,
        reward: Sequence[Annotated[Numbers, "S n m"]] | Numbers,
        transition: Sequence[Annotated[Numbers, "S n m next"]] | Numbers,
        features: Annotated[Numbers, "n m p"],
        available: Sequence[Annotated[Numbers, "S n"]] | Numbers | None = None,
    ) -> None:
        features = checks.check_finite("features", features)
        rewards = _convert_layers("reward", reward)
        transitions = _convert_layers("transition", transition)
        _require_matching_shapes(rewards, transitions, features)
        self.allowed = None
        if available is not None:
            masks = _check_masks(available, rewards)
            rewards = list(map(_fill_forbidden, rewards, masks))
            transitions = list(map(_fill_forbidden, transitions, masks))
            self.allowed = jnp.asarray(get_namespace(masks).concatenate(masks))
        for name, layers in {"reward": rewards, "transition": transitions}.items():
            for h, layer in enumerate(layers):
                checks.check_finite(f"{name}[{h}]", layer)
        # The last layer leads to one terminal state, so that every layer has a transition.
        transitions = [*map(_normalize_transition, itertools.count(), transitions)]
        transitions.append(np.ones((*rewards[-1].shape, 1)))
        groups = itertools.groupby(zip(rewards, transitions, strict=True), lambda rp: rp[1].shape)
        self.stages = tuple(Stage(*map(_stack_layers, zip(*run, strict=True))) for _, run in groups)
        self.features = jnp.asarray(features)

    @property
    def reward(self) -> tuple[Float[Array, "..."], ...]:
        return tuple(layer for s in self.stages for layer in jnp.unstack(s.reward, axis=-4))

    @property
    def transition(self) -> tuple[Float[Array, "..."], ...]:
        layers = [layer for s in self.stages for layer in jnp.unstack(s.transition, axis=-5)]
        return tuple(layers[:-1])

    @property
    def available(self) -> tuple[Bool[Array, "..."], ...]:
        *batch, n, _, _ = self.features.shape
        shape = *batch, sum(self.layers), n
        allowed = jnp.ones(shape, bool) if self.allowed is None else self.allowed
        return tuple(jnp.split(allowed, self.first_states[1:], axis=-2))

    @property
    def span(self) -> Float[Array, ""]:
        """The largest difference between the rewards of layers of one shape."""
        return jnp.array([jnp.ptp(stage.reward) for stage in self.stages]).max()

    @property
    def layers(self) -> tuple[int, ...]:
        """The number of states in each layer."""
        return tuple(s.reward.shape[-3] for s in self.stages for _ in range(s.reward.shape[-4]))

    @property
    def first_states(self) -> Int[np.ndarray, " H"]:
        """The index of each layer's first state on the internal axis of all states."""
        return np.cumsum((0, *self.layers[:-1]))

    def by_layer(self, values: Array) -> tuple[Array, ...]:
        return tuple(jnp.split(values, self.first_states[1:]))

    def restricted(self, weights: Float[Array, "k n"]) -> Float[Array, "S k n"]:
        """Renormalize `weights` over each state's allowed actions; uniform if all have weight 0."""
        allowed = jnp.concatenate(self.available)[:, None]
        weights = weights * allowed
        weights = jnp.where(weights.any(-1, keepdims=True), weights, allowed)
        return weights / weights.sum(-1, keepdims=True)

    def backward(
        self, decide: Callable[..., tuple[Array, Any]], *per_state: Any
    ) -> tuple[Array, Any]:
        """Backward induction: the initial state's value, and every state's decision.

        `decide(Q (S, n, m), *that layer's part of per_state)` gives values and decisions.
        """

        def back_up_layer(value: Array, layer: tuple[Stage, tuple[Any, ...]]) -> tuple[Array, Any]:
            (reward, transition), parts = layer
            return decide(reward + (transition * value).sum(-1), *parts)

        value, decisions, end = jnp.zeros(1), [], sum(self.layers)
        for stage in reversed(self.stages):
            shape = stage.reward.shape[:2]
            begin = end - shape[0] * shape[1]
            leaves, structure = jax.tree.flatten(per_state)
            parts = structure.unflatten(x[begin:end].reshape(shape + x.shape[1:]) for x in leaves)
            value, stacked = scan_layers(back_up_layer, value, (stage, parts), reverse=True)
            value = materialize_on_gpu(value)  # Or each layer's kernel fuses all later layers.
            decisions.insert(0, jax.tree.map(lambda x: lax.collapse(x, 0, 2), stacked))
            end = begin
        return value[0], jax.tree.map(lambda *x: jnp.concatenate(x), *decisions)


def get_namespace(*arrays: Any) -> Any:
    """NumPy for concrete arrays, so that input validation compiles nothing."""
    return np if checks.is_concrete(*arrays) else jnp


def scan_layers(step: Callable[..., Any], carry: Any, layers: Any, reverse: bool = False) -> Any:
    """`lax.scan`, except that a single layer may change the carry's shape."""
    if len(jax.tree.leaves(layers)[0]) > 1:
        return lax.scan(step, carry, layers, reverse=reverse)
    carry, output = step(carry, jax.tree.map(lambda x: x[0], layers))
    return carry, jax.tree.map(lambda x: x[None], output)


def require_single_game(game: Any) -> Game:
    if not isinstance(game, Game):
        raise ValueError(f"game must be a Game, not a {type(game).__name__}.")
    if game.features.ndim != 3:
        raise ValueError("game is a batch of games; map over it with jax.vmap.")
    return game


def flatten_policy(game: Game, policy: Any) -> Float[Array, "S n"]:
    """Validate `policy` and concatenate its layers. An invalid traced policy becomes NaN."""
    layers = _convert_layers("policy", policy)
    layers = [checks.check_finite(f"policy[{h}]", layer) for h, layer in enumerate(layers)]
    _require_layer_shapes("policy", layers, [(size, len(game.features)) for size in game.layers])
    for h, layer in enumerate(layers):
        _check_row_sums(f"policy[{h}]", layer)
    strategy = jnp.concatenate(layers)
    valid = (strategy >= 0).all() & (abs(strategy.sum(1) - 1) < _SUM_TOLERANCE).all()
    if game.allowed is not None:
        valid &= (game.allowed | (strategy == 0)).all()
        if checks.is_concrete(game.allowed):
            masks = np.split(np.asarray(game.allowed), game.first_states[1:])
            rule = "0 for an action that is not available"
            for h, (layer, mask) in enumerate(zip(layers, masks, strict=True)):
                checks.require_entries(f"policy[{h}]", layer, lambda x, m=mask: m | (x == 0), rule)
    return jnp.where(valid, strategy, jnp.nan)


def _check_masks(available: Any, rewards: list[Checked]) -> list[Checked]:
    if not np.iterable(available):
        raise ValueError("available must be a list with one array of booleans per layer.")
    masks = [get_namespace(mask).asarray(mask) for mask in available]
    _require_layer_shapes("available", masks, [reward.shape[:2] for reward in rewards])
    for h, mask in enumerate(masks):
        flags = checks.check_integers(f"available[{h}]", 1 * mask, 0, 1)
        if isinstance(flags, np.ndarray) and not flags.any(1).all():
            raise ValueError(
                f"State {flags.any(1).argmin()} of layer {h} has no available action; allow one, "
                "such as waiting."
            )
    return [mask.astype(bool) for mask in masks]


def _fill_forbidden(values: Checked, mask: Checked) -> Checked:
    """Copy an allowed action's values to forbidden ones, which then affect no maximum or span."""
    xp = get_namespace(values, mask)
    mask = mask.reshape(mask.shape + (1,) * (values.ndim - 2))
    first = xp.take_along_axis(values, mask.argmax(1, keepdims=True), 1)
    first = xp.where(mask.any(1, keepdims=True), first, np.nan)  # A traced mask is not validated.
    return xp.where(mask, values, first)


def _stack_layers(layers: tuple[Checked, ...]) -> Array:
    return jnp.asarray(get_namespace(layers).stack(layers))


def _convert_layers(name: str, layers: Any) -> list[Checked]:
    if not np.iterable(layers):
        raise ValueError(f"{name} must be a list with one array per layer.")
    return [checks.as_numeric_array(f"{name}[{h}]", x).astype(float) for h, x in enumerate(layers)]


def _require_layer_shapes(name: str, layers: list[Checked], expected: list[Any]) -> None:
    if (actual := [layer.shape for layer in layers]) != expected:
        raise ValueError(f"{name} needs one array per layer, of shapes {expected}, not {actual}.")


def _require_matching_shapes(
    rewards: list[Checked], transitions: list[Checked], features: Checked
) -> None:
    if features.ndim != 3 or not features.size:
        raise ValueError(
            "features must have the shape (leader actions, follower actions, features), "
            f"but its shape is {features.shape}."
        )
    n, m, p = features.shape
    for h, reward in enumerate(rewards):
        if reward.shape[1:] != (n, m) or not reward.size:
            raise ValueError(
                f"reward[{h}] must have the shape (states, {n}, {m}) to match features, "
                f"but its shape is {reward.shape}."
            )
    layers = tuple(len(reward) for reward in rewards)
    require_size(layers, n, m, p)
    if len(transitions) != len(rewards) - 1:
        raise ValueError(
            f"transition must have one layer fewer than reward's {len(rewards)}, "
            f"but it has {len(transitions)}."
        )
    for h, transition in enumerate(transitions):
        if transition.shape != (shape := (layers[h], n, m, layers[h + 1])):
            raise ValueError(
                f"transition[{h}] must have the shape {shape} to lead from layer {h} to the next, "
                f"but its shape is {transition.shape}."
            )


def require_size(layers: tuple[int, ...], n: int, m: int, p: int) -> None:
    if not layers:
        raise ValueError("A game needs at least one layer.")
    pairs = list(itertools.pairwise((*layers, 1)))
    for quantity, size, limit in [
        ("actions for one player", max(n, m), MAX_ACTIONS),
        ("features", p, MAX_FEATURES),
        ("states", sum(layers), MAX_STATES),
        ("transition probabilities", n * m * sum(a * b for a, b in pairs), MAX_TRANSITIONS),
        ("changes of layer shape", len(list(itertools.groupby(pairs))), MAX_STAGES),
    ]:
        if size > limit:
            raise ValueError(f"The game has {size:,} {quantity}; use at most {limit:,}.")


def _check_row_sums(name: str, probs: Checked) -> Checked:
    """Require each row of `probs` to be a distribution, and return the row sums."""
    checks.require_entries(name, probs, lambda x: x >= 0, "0 or more")
    sums = probs.sum(-1)
    checks.require_entries(f"{name}.sum(-1)", sums, lambda x: abs(x - 1) < _SUM_TOLERANCE, "1")
    return sums


def _normalize_transition(h: int, transition: Checked) -> Checked:
    """An invalid traced row cannot raise, so it becomes NaN."""
    sums = _check_row_sums(f"transition[{h}]", transition)
    valid = (abs(sums - 1) < _SUM_TOLERANCE) & (transition >= 0).all(-1)
    return transition / get_namespace(sums).where(valid, sums, np.nan)[..., None]
