"""The attacker base class, its batch axes and its validation."""

from __future__ import annotations

import abc
import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from nljax import checks
from nljax._backend.compilation import cached_jit, detect_changes


class _CoreRanks:
    """The rank of each leaf of a single attacker. A leaf's further, leading axes are batch axes.

    Shapes alone cannot tell a batch of N slopes from one slope per target. The ranks are static
    data, so they survive `vmap`, `jax.tree.map` and `mle`, which add or remove batch axes.
    """

    def __init__(self, ranks: tuple[int, ...] | None) -> None:
        self.ranks = ranks

    def __eq__(self, other: object) -> bool:
        """None matches any ranks, so that a prefix tree such as `in_axes` matches its attacker."""
        return isinstance(other, _CoreRanks) and (
            None in (self.ranks, other.ranks) or self.ranks == other.ranks
        )

    def __hash__(self) -> int:
        return 0


class Attacker(eqx.Module):
    """The base class of attackers. Give a subclass its fields, and `log_probs`.

    Its floating-point leaves, arrays or Python floats, are its parameters. Keep anything else in a
    field with `equinox.field(static=True)`, or pass it as part of the coverage.

    The constructor builds one attacker, and `log_probs` is written for one. Leading axes that
    `mle`, `jax.vmap` or `jax.tree.map` then add to its arrays make a batch, and `probs` puts them
    before the coverage's axes.

    Examples:
        >>> class Logit(Attacker):
        ...     slope: float
        ...     def log_probs(self, coverage):
        ...         return jax.nn.log_softmax(self.slope * coverage)
        >>> print(Logit(-2.0).probs(jnp.array([0, 0.5])).round(3))
        [0.731 0.269]
    """

    _core_ranks: _CoreRanks | None = eqx.field(default=None, static=True, init=False, repr=False)

    def __check_init__(self) -> None:
        self._record_core_ranks()

    @abc.abstractmethod
    def log_probs(self, coverage: Any) -> Float[Array, "... N"]:
        """The log-probability of an attack on each of N targets, under coverages (..., N)."""

    def probs(self, coverage: Any) -> Float[Array, "... N"]:
        return jnp.exp(self._compute_batch_log_probs(coverage))

    def __getitem__(self, index: Any) -> Any:
        """Some attackers of a batch. Without batch axes, it indexes every array's leading axes."""
        is_batch = get_batch_shape(self)
        arrays, rest = partition_batch(self) if is_batch else eqx.partition(self, eqx.is_array)
        selected = jax.tree.map(
            lambda x: x[checks.check_batch_index(index, self._get_index_shape(x))], arrays
        )
        return _clip_core_ranks(eqx.combine(selected, rest))

    def _get_index_shape(self, array: Array | np.ndarray) -> tuple[int, ...]:
        return get_batch_shape(self) or array.shape

    def _record_core_ranks(self) -> None:
        leaves = jax.tree.leaves(self)
        is_prefix_tree = not any(eqx.is_array(x) or isinstance(x, float) for x in leaves)
        ranks = None if is_prefix_tree else tuple(len(_get_shape(x)) for x in leaves)
        object.__setattr__(self, "_core_ranks", _CoreRanks(ranks))

    def _get_leaf_batch_shapes(self) -> list[tuple[int, ...]]:
        """For each leaf; () if all attackers of the batch share it."""
        shapes = list(map(_get_shape, jax.tree.leaves(self)))
        ranks = self._core_ranks and self._core_ranks.ranks
        if ranks is None or len(ranks) != len(shapes):  # `eqx.tree_at` may add or remove leaves.
            return [()] * len(shapes)
        return [x[: max(len(x) - rank, 0)] for x, rank in zip(shapes, ranks, strict=True)]

    def _compute_batch_log_probs(self, coverage: Any) -> Float[Array, "... N"]:
        return map_attackers(lambda attacker: attacker.log_probs(coverage), self)

    def __repr__(self) -> str:
        return eqx.tree_pformat(self, short_arrays=False)


def get_batch_shape(model: Attacker) -> tuple[int, ...]:
    """The batch axes of any attacker; () for a single one."""
    paths = (jax.tree_util.keystr(path)[1:] for path, _ in jax.tree.leaves_with_path(model))
    shapes = dict(zip(paths, model._get_leaf_batch_shapes(), strict=True))
    return checks.broadcast_batch_shapes(**shapes)


def partition_batch(model: Attacker) -> tuple[Any, Any]:
    """Like `eqx.partition`: the batched arrays, broadcast to the batch shape, and shared leaves."""
    batch_shape, (leaves, structure) = get_batch_shape(model), jax.tree.flatten(model)
    batched, shared = [], []
    for leaf, shape in zip(leaves, model._get_leaf_batch_shapes(), strict=True):
        if shape not in ((), batch_shape):
            leaf = jnp.broadcast_to(leaf, batch_shape + leaf.shape[len(shape) :])
        batched.append(leaf if shape else None)
        shared.append(None if shape else leaf)
    return structure.unflatten(batched), structure.unflatten(shared)


def map_attackers(function: Callable[[Any], Any], model: Attacker) -> Any:
    """Apply `function` to each attacker of a batch. The results start with the batch axes."""
    if not (batch_shape := get_batch_shape(model)):
        return function(model)
    batched, shared = partition_batch(model)
    size, rank = math.prod(batch_shape), len(batch_shape)
    flat = jax.tree.map(lambda x: x.reshape(size, *x.shape[rank:]), batched)
    # Not `vmap`, which would run both branches of a user's `cond`.
    results = jax.lax.map(lambda arrays: function(eqx.combine(arrays, shared)), flat)
    return jax.tree.map(lambda x: x.reshape(batch_shape + x.shape[1:]), results)


def infer_leading_batch_axis(model: Attacker, coverage_size: int) -> Attacker:
    """Mark the arrays' common leading axis as a batch axis, if `model` cannot be one attacker.

    This covers stacked arrays that were passed to the constructor. Otherwise return `model`.
    """
    sizes = {shape[0] for leaf in jax.tree.leaves(model) if (shape := _get_shape(leaf))}
    if get_batch_shape(model) or len(sizes) != 1 or _is_single_attacker(model, coverage_size):
        return model
    has_stacked_scalar = any(
        field.type in (float, "float") and _get_shape(getattr(model, field.name))
        for field in dataclasses.fields(model)
    )
    # The axis may index targets, in which case `coverage_size` is the caller's mistake.
    if not has_stacked_scalar and _is_single_attacker(model, sizes.pop()):
        return model
    first = _clip_core_ranks(jax.tree.map(lambda x: x[0] if _get_shape(x) else x, model))
    if not _is_single_attacker(first, coverage_size):
        return model
    return jax.tree.unflatten(jax.tree.structure(first), jax.tree.leaves(model))


def _is_single_attacker(model: Attacker, coverage_size: int) -> bool:
    """Whether `log_probs` returns one number per target. A `coverage_size` of 1 broadcasts."""
    coverage = jax.ShapeDtypeStruct((coverage_size,), float)
    try:
        shape = eqx.filter_eval_shape(compute_log_probs, model, coverage).shape
    except (TypeError, ValueError, IndexError):  # JAX raises these for incompatible shapes.
        return False
    return len(shape) == 1 and coverage_size in (1, shape[0])


def _get_shape(leaf: Any) -> tuple[int, ...]:
    return getattr(leaf, "shape", ())


def _clip_core_ranks(model: Any) -> Any:
    """Update `model._core_ranks` if indexing has removed some of a leaf's core axes."""
    ranks = model._core_ranks and model._core_ranks.ranks
    pairs = zip(jax.tree.leaves(model), ranks or (), strict=False)
    if any(len(_get_shape(leaf)) < rank for leaf, rank in pairs):
        model._record_core_ranks()
    return model


def format_fields(instance: Any, **fields: Any) -> str:
    """A repr with a line for each field. NumPy abridges long arrays."""

    def format_field(name: str, value: Any) -> str:
        is_array = eqx.is_array(value) and checks.is_concrete(value)
        text = np.array2string(np.asarray(value), separator=", ") if is_array else repr(value)
        return f"  {name}=" + text.replace("\n", "\n" + " " * (2 + is_array * (len(name) + 1)))

    body = ",\n".join(map(format_field, fields, fields.values()))
    return f"{type(instance).__name__}(\n{body}\n)"


def require_attacker(model: Any, caller: str) -> Attacker:
    """Convert each leaf that is a float, or is annotated as one, to a float64 array."""
    if not isinstance(model, Attacker):
        raise ValueError(
            f"{caller} takes a NestedLogit or another nljax.Attacker, not a {type(model).__name__}."
        )

    def convert_leaf(path: tuple[Any, ...], leaf: Any) -> Any:
        is_narrow_float = eqx.is_inexact_array(leaf) and leaf.dtype != np.float64
        if _is_integer(leaf) and _get_declared_type(model, path) is float:
            return jnp.asarray(leaf, float)
        return jnp.asarray(leaf, float) if is_narrow_float or isinstance(leaf, float) else leaf

    return _clip_core_ranks(jax.tree.map_with_path(convert_leaf, model))


def require_float_parameters(model: Attacker, coverage: Any) -> None:
    """Reject an integer leaf that could be a start value, since `mle` would leave it unfitted."""
    leaves, structure = jax.tree.flatten_with_path(model)
    for index, (path, leaf) in enumerate(leaves):
        if not _is_integer(leaf) or _get_declared_type(model, path) is int:
            continue
        converted = [x for _, x in leaves]
        converted[index] = jnp.asarray(leaf, float)
        try:
            eqx.filter_eval_shape(compute_log_probs, structure.unflatten(converted), coverage)
        except (TypeError, ValueError, IndexError):  # It is an index or a size, not a parameter.
            continue
        raise ValueError(
            f"{type(model).__name__}{jax.tree_util.keystr(path)} has an integer type, so mle would "
            "not fit it. For a parameter, start from floats, such as 0.0 in place of 0; for fixed "
            "data, annotate the field as int or jaxtyping.Int[jax.Array, '...']."
        )


def _is_integer(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.integer) if eqx.is_array(leaf) else type(leaf) is int


def _get_declared_type(model: Attacker, path: tuple[Any, ...]) -> type | None:
    """`float` or `int`, if the annotation of the innermost field on `path` names just one."""
    node, annotation = model, ""
    for key in path:
        if isinstance(key, jax.tree_util.GetAttrKey) and dataclasses.is_dataclass(node):
            annotation = {x.name: x.type for x in dataclasses.fields(node)}.get(key.name, "")
        children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda x, root=node: x is not root)
        node = dict(children)[key,]
    # As text, because postponed annotations are strings that may not be resolvable.
    names = set(re.findall(r"\b(float|u?int)(?:eger|\d*)\b", str(annotation).lower()))
    return None if len(names) != 1 else float if names == {"float"} else int


def compute_validated_log_probs(model: Attacker, coverage: Any) -> Float[Array, "... N"]:
    """A user's log-probabilities, batch axes first. Concrete ones must be normalized."""
    detect_changes(compute_log_probs, model, coverage)
    log_probs = _compiled_log_probs(model, coverage)
    if checks.is_concrete(log_probs):
        sums = np.exp(np.asarray(log_probs)).sum(-1)
        if (bad_sums := sums[abs(sums - 1) > 1e-5]).size:  # The tolerance allows for float32.
            raise ValueError(
                f"The probabilities of this {type(model).__name__} sum to {bad_sums[0]:g}, "
                "not 1; end its log_probs with jax.nn.log_softmax or nljax.nested_log_probs."
            )
    return log_probs


def compute_log_probs(model: Attacker, coverage: Any) -> Float[Array, "... N"]:
    """`model.log_probs` for a single attacker or a batch, whose axes come first."""
    return model._compute_batch_log_probs(coverage).astype(float)


_compiled_log_probs = cached_jit()(compute_log_probs)
