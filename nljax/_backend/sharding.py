"""Batches that lie on a mesh of devices: each device works on its own runs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
from jax import lax
from jax.core import Tracer
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from nljax._backend.jax_internals import get_varying_axes, set_varying_axes

ArrayFunction = Callable[[Sequence[Any]], Any]


def _get_sharding(array: Any) -> NamedSharding | None:
    """How an array lies on a mesh, if that is known and `shard_map` has not taken over."""
    traced = isinstance(array, Tracer)
    sharding = getattr(jax.typeof(array) if traced else array, "sharding", None)
    if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
        return None
    # Under `jit`, XLA lays out arrays on automatic axes by itself.
    usable = [AxisType.Explicit] if traced else [AxisType.Explicit, AxisType.Auto]
    return sharding if all(kind in usable for kind in sharding.mesh.axis_types) else None


class Placement(NamedTuple):
    """The runs are split as the caller split them, and all else is on every device."""

    mesh: Any
    runs: PartitionSpec
    arrays: tuple[PartitionSpec, ...]

    def map_devices(self, function: ArrayFunction, arrays: Sequence[Any]) -> Any:
        if self.mesh.are_all_axes_explicit:
            shardings = [NamedSharding(self.mesh, spec) for spec in self.arrays]
            arrays = jax.sharding.reshard(list(arrays), shardings)
        specs = {"in_specs": (list(self.arrays),), "out_specs": self.runs}
        return jax.shard_map(function, mesh=self.mesh, **specs)(list(arrays))


def find_placement(arrays: Sequence[Any], is_batched: Sequence[bool]) -> Placement | None:
    pairs = zip(map(_get_sharding, arrays), is_batched, strict=True)
    if not (placed := [(sharding, flag) for sharding, flag in pairs if sharding]):
        return None
    splits = (sharding.spec[0] for sharding, flag in placed if flag and sharding.spec)
    runs = PartitionSpec(next(filter(None, splits), None))
    specs = tuple(runs if flag else PartitionSpec() for flag in is_batched)
    return Placement(placed[0][0].mesh, runs, specs)


def call_as_one_device(function: ArrayFunction, arrays: Sequence[Any]) -> Any:
    """Call a function, if inside `shard_map` then as if there were no other devices.

    `shard_map` rejects any loop whose state starts as a constant and comes to differ by device, as
    nearly all do, in optax too. The function talks to no other device, so it need not know.
    """
    if not (axes := frozenset().union(*map(get_varying_axes, arrays))):
        return function(arrays)
    arrays = [lax.pcast(x, tuple(axes - get_varying_axes(x)), to="varying") for x in arrays]
    results = function([set_varying_axes(x, frozenset()) for x in arrays])
    return jax.tree.map(lambda x: set_varying_axes(x, axes) if eqx.is_array(x) else x, results)
