"""`jit` for eager calls, with a choice of compilation tier and a cache between processes."""

import functools
import uuid
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from nljax._backend import cache, tiers
from nljax._backend.analysis import Analysis, analyze_value
from nljax._backend.cache import CacheKey, LruCache
from nljax._backend.device import is_cpu
from nljax._backend.fingerprint import Fingerprinter
from nljax._backend.jax_internals import is_tracing
from nljax._backend.sharding import call_as_one_device
from nljax._backend.threads import ThreadPool
from nljax._backend.trees import Static, split_tree

_TRACE_WEIGHT = 16
"""A trace holds megabytes, so fewer are kept."""

_programs, _digests, _prefetches = LruCache(1024), LruCache(1024), LruCache(1024)

_generation, _generation_context = 0, jax.make_user_context(default_value=0)
"""Part of JAX's cache keys while nljax traces. Raising it leaves the user's own entries valid."""


@contextmanager
def use_tracing_config() -> Generator[None]:
    """nljax's own code relies on NumPy's promotion rules, whichever the caller has chosen."""
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        _generation_context(_generation),
    ):
        yield


def is_eager(arrays: Sequence[Any]) -> bool:
    """Whether no transformation, device placement or debugging option involves JAX's own `jit`."""
    config: Any = jax.config
    if is_tracing() or config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs:
        return False
    is_placed = any(isinstance(x, Tracer) or getattr(x, "committed", False) for x in arrays)
    return not is_placed and jax.sharding.get_abstract_mesh().empty


def cached_jit[Result](
    passes: int | float | Callable[..., int] = 1, options: Mapping[str, Any] | None = None
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Like `equinox.filter_jit`, for a function that makes this many `passes` over its arguments.

    `passes` may be a function of those arguments, which must all be positional.
    """

    def decorate_function(function: Any) -> Any:
        staged = eqx.filter_jit(function)

        def compile_for(*arguments: Any) -> Callable[[Sequence[Any]], Any]:
            size = sum(x.size for x in split_tree(arguments)[0])
            work = size * (passes(*arguments) if callable(passes) else passes)
            return compile_call(function, arguments, tiers.estimate_work(size, work), options or {})

        @functools.wraps(function)
        def call_compiled(*arguments: Any) -> Any:
            arrays, static = split_tree(arguments)
            if is_eager(arrays):
                return compile_for(*arguments)(arrays)
            with use_tracing_config():
                return call_as_one_device(lambda local: staged(*static.combine(local)), arrays)

        vars(call_compiled)["compile_for"] = compile_for
        return call_compiled

    return decorate_function


def compile_ahead(function: Any, *arguments: Any) -> None:
    """Compile a `cached_jit` function on an idle core. The call itself raises any error again."""

    def start_thread() -> tuple[None, int]:
        (thread := ThreadPool(1)).submit(function.compile_for, *arguments)
        return thread.shutdown(wait=False), 1

    if is_eager(split_tree(arguments)[0]):
        _prefetches.get(_Call.from_arguments(function, arguments), start_thread)


def run_with_numpy(function: Callable[..., Any], *arguments: Any) -> Any:
    """A few operations, by NumPy where it can. JAX would compile each of them for each shape."""
    if not is_cpu() or not is_eager(jax.tree.leaves(arguments)):
        return function(*arguments)
    with np.errstate(all="ignore"):
        return jax.device_put(function(*jax.tree.map(np.asarray, arguments)))


def put_on_device(array: Any) -> Any:
    """`jnp.asarray`, which would compile a copy for each shape."""
    is_numpy = isinstance(array, np.ndarray | np.generic)
    return jax.device_put(array) if is_numpy and is_eager([]) else jnp.asarray(array)


def compile_call(
    function: Callable[..., Any], arguments: Any, work: int | float, options: Mapping[str, Any]
) -> Callable[[Sequence[Any]], Any]:
    """A function of the arrays in `arguments`, compiled in the tier that suits `work`."""
    call = _Call.from_arguments(function, arguments)
    trace = functools.cache(call.trace)  # Once, for the key, the result's structure and the code.
    key, result, keyed_trace = _programs.get(call, lambda: _identify_program(call, trace))

    @use_tracing_config()
    def lower_call() -> jax.stages.Lowered:
        return (keyed_trace or trace()[0]).lower()

    options = tiers.get_options(tiers.skips_optimization(work), options)
    executable = cache.get_executable(key, lower_call, options)
    return lambda arrays: result.combine(executable(*arrays))


@use_tracing_config()
def trace_function(
    function: Callable[..., Any], static: Static, specs: Sequence[tuple[Any, ...]]
) -> tuple[jax.stages.Traced, Static]:
    """A fresh trace for data of these (shape, dtype) `specs`, and the result's static part."""
    statics = []

    def compute_arrays(*arrays: Any) -> list[Any]:
        results, result_static = split_tree(function(*static.combine(arrays)))
        statics.append(result_static)
        return results

    compute_arrays.__name__ = function.__name__
    return jax.jit(compute_arrays).trace(*(jax.ShapeDtypeStruct(*x) for x in specs)), statics[0]


def get_cache_key(analysis: Analysis) -> CacheKey:
    """An opaque program may have changed unseen, so it shares no code."""
    return CacheKey(uuid.uuid4().hex, False) if analysis.is_opaque else CacheKey(analysis.digest)


class _Call(NamedTuple):
    """Everything that decides what is compiled."""

    function: Callable[..., Any]
    static: Static
    specs: tuple[tuple[Any, ...], ...]
    context: tuple[Any, ...]

    @classmethod
    def from_arguments(cls, function: Callable[..., Any], arguments: Any) -> "_Call":
        arrays, static = split_tree(arguments)
        specs = tuple((x.shape, x.dtype) for x in arrays)
        return cls(function, static, specs, (cache.get_context(), _generation))

    def trace(self) -> tuple[jax.stages.Traced, Static]:
        return trace_function(self.function, self.static, self.specs)

    def compute_digest(self) -> str:
        return analyze_value(self.trace()[0].lojax.jaxpr).digest


class _Program(NamedTuple):
    key: CacheKey
    result: Static
    trace: jax.stages.Traced | None
    """If the key is its digest. A later trace might read other globals, and be another program."""


def _identify_program(call: _Call, trace: Callable[[], Any]) -> tuple[_Program, int]:
    """By its arguments if all the code is nljax's, or else by its trace; with its cache weight."""
    fingerprinter, function = Fingerprinter(), call.function
    specs = [(shape, str(dtype)) for shape, dtype in call.specs]
    key = fingerprinter.compute_key(
        (function.__module__, function.__qualname__, *call.static, specs)
    )
    if key and (
        stored := cache.memoize_on_disk(key, lambda: fingerprinter.pack_result(trace()[1]))
    ):
        return _Program(key, fingerprinter.unpack_result(stored), None), 1
    traced, result = trace()
    return _Program(get_cache_key(analyze_value(traced.lojax.jaxpr)), result, traced), _TRACE_WEIGHT


def detect_changes(method: Callable[..., Any], instance: Any, *arguments: Any) -> None:
    """Invalidate nljax's traces if a user's class no longer computes what it did.

    JAX identifies a method by its class, and so would keep a global's old value. Calls with other
    shapes may share inner traces, so the class's first call is checked along with this one.
    """
    global _generation
    if type(instance).__module__.startswith("nljax."):
        return
    call = _Call.from_arguments(method, (instance, *arguments))
    digest = call.compute_digest()
    first_call, first_digest = _digests.get(type(instance), lambda: ((call, digest), 1))
    is_unchanged = _digests.get(call, lambda: (digest, 1)) == digest
    try:
        is_unchanged &= call == first_call or first_call.compute_digest() == first_digest
    except Exception:  # It worked before, so something has changed, such as a global's shape.
        is_unchanged = False
    if not is_unchanged:
        _generation += 1
        _programs.clear()
        _digests.clear()
        call = _Call.from_arguments(method, (instance, *arguments))
        digest = _digests.get(call, lambda: (call.compute_digest(), 1))
        _digests.get(type(instance), lambda: ((call, digest), 1))
