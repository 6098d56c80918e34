"""Which targets share a nest."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from nljax import checks
from nljax._backend.segments import IN_BOUNDS, reduce_by_group
from nljax.checks import Checked, Numbers

Gamma = Annotated[Numbers, "*batch G"] | Mapping[Any, Numbers]


class Grouping:
    """The base class of `Nests` and `Tree`."""

    index: tuple[int, ...]
    labels: tuple[int | str, ...]

    @property
    def has_labels(self) -> bool:
        return self.labels != tuple(range(self.count))

    @property
    def targets(self) -> int:
        return len(self.index)

    @property
    def count(self) -> int:
        return len(self.labels)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Nests(Grouping):
    """A partition of the targets. It is hashable and has no array leaves, so `jit` takes it."""

    index: tuple[int, ...]
    """Each target's nest, as an index into `labels` and in `gamma`."""
    labels: tuple[int | str, ...]

    @classmethod
    def of(cls, nests: Any) -> "Nests":
        """From each target's nest number or name. Names are ordered as they first appear."""
        if isinstance(nests, Nests):
            return nests
        if not checks.is_concrete(nests):
            raise ValueError("nests cannot be traced; pass model.nests, which jit keeps static.")
        labels = np.asarray(nests, dtype=object)
        if labels.ndim != 1 or len(labels) < 2:
            raise ValueError(
                f"nests must list the nest of each of two or more targets, like [0, 0, 1, 1], "
                f"but it is {nests!r:.60}."
            )
        if all(isinstance(name, str) for name in labels):
            names = list(map(str.__str__, labels))  # `str` would give an enum member's name.
            indices = {name: index for index, name in enumerate(dict.fromkeys(names))}
            return cls(tuple(indices[name] for name in names), tuple(indices))
        index = checks.check_integers("nests", nests, 0, len(labels) - 1).tolist()
        if unused := set(range(max(index))) - set(index):
            raise ValueError(f"No target is in nest {min(unused)}; number nests 0, 1, 2, ...")
        return cls(tuple(index), tuple(range(max(index) + 1)))

    def __repr__(self) -> str:
        by_target = np.array(self.labels)[self.of_target]
        return f"Nests.of({np.array2string(by_target, separator=', ')})"

    @property
    def compiled_as(self) -> tuple[int, ...]:
        """The compilation cache's key. It omits `labels`, which affect no result."""
        return self.index

    @cached_property
    def of_target(self) -> Int[np.ndarray, " N"]:
        return np.array(self.index)

    @cached_property
    def lone(self) -> Bool[np.ndarray, " G"]:
        """Nests of one target, whose γ has no effect."""
        return np.bincount(self.of_target) == 1

    @cached_property
    def last(self) -> Int[np.ndarray, " G"]:
        """Each nest's last target."""
        return self.targets - 1 - np.unique(self.of_target[::-1], return_index=True)[1]

    def spread(self, values: Shaped[Array, "*rest G"]) -> Shaped[Array, "*rest N"]:
        """Give each target its nest's value."""
        return values.at[..., self.of_target].get(**IN_BOUNDS)

    def sum(self, values: Shaped[Array, "*rest N"]) -> Shaped[Array, "*rest G"]:
        """Over each nest's targets."""
        return reduce_by_group("add", values, self.of_target)

    def max(self, values: Float[Array, "*rest N"]) -> Float[Array, "*rest G"]:
        return reduce_by_group("max", values, self.of_target)

    def places_of(self, other: "Nests") -> Int[np.ndarray, " others"]:
        """For each nest of `other`, the index of the nest here with the same targets, or −1."""
        indices = self.of_target[other.last]
        overlap = np.bincount(other.of_target, self.of_target == indices[other.of_target])
        other_sizes, sizes = np.bincount(other.of_target), np.bincount(self.of_target)[indices]
        return np.where((overlap == other_sizes) & (overlap == sizes), indices, -1)

    def position(self, label: Any) -> int:
        checks.check_choice("nest", label, self.labels)
        return self.labels.index(label)


def check_gamma(gamma: Any, nests: Any) -> Annotated[Checked, "*batch G"]:
    """γ in the order of the nests, from one number, one per nest, or a mapping."""
    return check_gamma_for_structure(gamma, Nests.of(nests), ordered=isinstance(nests, Nests))


def check_gamma_for_structure(
    gamma: Any, structure: Any, ordered: bool
) -> Annotated[Checked, "*batch G"]:
    """For `Nests` or a `Tree`. Named nests need a mapping unless `gamma` is already `ordered`."""
    if isinstance(gamma, Mapping):
        return _check_gamma_mapping(gamma, structure)
    array = checks.check_positive("gamma", gamma)
    if array.ndim == 0:
        return array * np.ones(structure.count)
    if not ordered and (names := [x for x in structure.labels if isinstance(x, str)]):
        raise ValueError(
            f"Named nests take gamma as a mapping, like {{{names[0]!r}: 2.0, ...}}, "
            "so that no order is guessed."
        )
    checks.check_last_axis("gamma", array, structure.count, "nest")
    return array


def _check_gamma_mapping(gamma: Mapping[Any, Any], nests: Any) -> Checked:
    for label in gamma:
        checks.check_choice("nest", label, nests.labels)
    values = {label: checks.check_positive("gamma", value) for label, value in gamma.items()}
    for label, is_singleton in zip(nests.labels, nests.lone, strict=True):
        if label not in values and not is_singleton:
            raise ValueError(f"gamma has no value for nest {label!r}; add one.")
    numpy = np if checks.is_concrete(list(values.values())) else jnp
    columns = [values.get(label, 1.0) for label in nests.labels]
    return numpy.stack(numpy.broadcast_arrays(*columns), axis=-1)
