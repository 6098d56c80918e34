"""Every use of JAX beyond its public API. `tests/backend/test_jax_internals.py` checks each."""

import copyreg
import pkgutil
from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
from jax._src.config import trace_context_names
from jax._src.layout import AutoLayout
from jax.extend.core import Primitive, find_top_trace
from jax.interpreters import ad, batching, mlir
from jaxlib import xla_client

Config = tuple[tuple[str, Any], ...]
"""The names and values of JAX's configuration options."""

_OPTIONS: Any = jax.config._value_holders
_COMPILER_INPUTS = sorted(_OPTIONS.keys() & set(trace_context_names()) - {"jax_default_device"})


def get_config() -> Config:
    """The options that JAX's own cache keys include, as this thread sees them."""
    return tuple((name, _OPTIONS[name].value) for name in _COMPILER_INPUTS)


@contextmanager
def use_config(config: Config) -> Generator[None]:
    """Apply another thread's or process's `config` to this thread."""
    with ExitStack() as stack:
        for name, value in config:
            if _OPTIONS[name].value != value:
                stack.enter_context(_OPTIONS[name](value))
        yield


def is_tracing() -> bool:
    """Whether a transformation is active, even one that has traced none of the arguments."""
    return type(find_top_trace(())).__name__ != "EvalTrace"


def get_device_fingerprint(device: Any) -> int:
    """It differs between processors whose compiled code is not interchangeable."""
    return xla_client.get_topology_for_devices([device]).fingerprint()


def get_varying_axes(array: Any) -> frozenset[Any]:
    """The `shard_map` axes along which `array` may differ between devices."""
    return jax.typeof(array).mat.varying


def set_varying_axes(array: Any, axes: frozenset[Any]) -> Any:
    """The identity, which changes only the result of `get_varying_axes`."""
    return _retype.bind(array, varying=axes)


def _retype_aval(aval: Any, varying: frozenset[Any]) -> Any:
    sharding = aval.sharding.update(mesh=jax.sharding.get_abstract_mesh())  # A constant has none.
    return aval.update(sharding=sharding, manual_axis_type=aval.mat.update(varying=varying))


_retype = Primitive("nljax_retype")
_retype.def_abstract_eval(_retype_aval)
mlir.register_lowering(_retype, lambda _, value, varying: [value])
ad.deflinear2(_retype, lambda ct, x, varying: [_retype.bind(ct, varying=x.aval.mat.varying)])
batching.defvectorized(_retype)

# JAX compares this singleton by identity, but pickle copies it. The results of an executable that
# is loaded from disk would then have a type of their own, which `jax.grad` rejects.
copyreg.pickle(type(AutoLayout), lambda _: (pkgutil.resolve_name, ("jax._src.layout:AutoLayout",)))
