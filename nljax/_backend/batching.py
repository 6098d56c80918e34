"""Turn a function of one run into a batched kernel that composes with JAX's transformations."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from nljax._backend import sharding, tiers
from nljax._backend.chunks import fold_chunks
from nljax._backend.compilation import compile_call, is_eager, use_tracing_config
from nljax._backend.device import allocate_aligned, choose_gpu_width, count_cores, is_cpu
from nljax._backend.interpreter import vmap_trailing
from nljax._backend.threads import ThreadPool
from nljax._backend.trees import Static, split_tree

_WORK_PER_SLICE = 2**18
"""The work in one thread's call: about a millisecond, which hides the cost of making it."""


class ChunkWidth(int):
    """A shared argument of this type is replaced by the number of lanes that the kernel runs on."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Kernel:
    """Everything static, which decides what is compiled."""

    function: Callable[..., Any]
    static: Static
    is_batched: tuple[bool, ...]
    """Which arrays have a first axis of runs."""
    width: int

    def compute_run(self, *arrays: Any) -> Any:
        arguments = self.static.combine(arrays)
        return self.function(
            *jax.tree.map(lambda x: self.width if isinstance(x, ChunkWidth) else x, arguments)
        )

    def count_runs(self, arrays: Sequence[Any]) -> int:
        return next((len(x) for x, flag in zip(arrays, self.is_batched, strict=True) if flag), 1)

    def map_batched(self, function: Callable[[Any], Any], arrays: Sequence[Any]) -> list[Any]:
        return [function(x) if flag else x for x, flag in zip(arrays, self.is_batched, strict=True)]


def map_runs(
    function: Callable[..., Any], shared: Any, per_run: Any, batch_rank: int, width: int, work: int
) -> Any:
    """Call `function(shared, per_run)` for each run of a batch, `width` runs at a time.

    Every array in `per_run` starts with `batch_rank` axes, which broadcast together to the batch.
    So does every array of the result. `work` is about how many entries one run processes.
    """
    arrays, static = split_tree((shared, per_run))
    shared_count = len(split_tree(shared)[0])
    ranks = [0] * shared_count + [batch_rank] * (len(arrays) - shared_count)
    batch, flags, arrays = _flatten_batch(arrays, ranks)
    kernel, run_count = _Kernel(function, static, flags, width), math.prod(batch)
    if not is_eager(arrays):
        return _run_traced(kernel, batch, arrays)
    run_size = max(math.prod(x.shape[flag:]) for x, flag in zip(arrays, flags, strict=True))
    total_work = tiers.estimate_work(run_size, work, run_count)
    if run_count == 1:
        return compile_call(_run_single, (kernel, batch, arrays), total_work, {})(arrays)
    return jax.device_put(_unflatten_batch(_run_threaded(kernel, arrays, work, total_work), batch))


def _flatten_batch(arrays: Sequence[Any], ranks: list[int]) -> tuple[Any, tuple[bool, ...], list]:
    """The batch shape, which arrays differ by run, and the arrays with one batch axis or none."""
    shapes = [x.shape[:rank] for x, rank in zip(arrays, ranks, strict=True)]
    batch, flags = np.broadcast_shapes(*shapes), tuple(math.prod(shape) != 1 for shape in shapes)

    def flatten_array(array: Any, rank: int, is_batched: bool) -> Any:
        run_shape, numpy = array.shape[rank:], np if isinstance(array, np.ndarray) else jnp
        if rank == is_batched:
            return array
        if not is_batched:
            return array.reshape(run_shape)
        return numpy.broadcast_to(array, batch + run_shape).reshape(-1, *run_shape)

    return batch, flags, list(map(flatten_array, arrays, ranks, flags))


def _unflatten_batch(results: Any, batch: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), results)


def _run_chunks(kernel: _Kernel, arrays: Sequence[Any], stop: Any = None) -> Any:
    """The results, with one batch axis. Chunks past run `stop` are left uninitialized."""
    run_count = kernel.count_runs(arrays)
    width = min(kernel.width, run_count)
    if not is_cpu() and stop is None:  # Equal chunks, or up to half of a GPU's lanes would overlap.
        width = -(-run_count // -(-run_count // width))

    def compute_chunk(start: Array, _: Array) -> Any:
        chunk = kernel.map_batched(
            lambda x: jnp.moveaxis(lax.dynamic_slice_in_dim(x, start, width), 0, -1), arrays
        )
        compute_run = replace(kernel, width=width).compute_run
        results = vmap_trailing(compute_run, chunk, kernel.is_batched, width)
        return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), results)

    def allocate_result(chunk: Any) -> Array:
        return jnp.empty((run_count, *chunk.shape[1:]), chunk.dtype)

    store_chunk = functools.partial(lax.dynamic_update_slice_in_dim, axis=0)
    return fold_chunks(compute_chunk, allocate_result, store_chunk, run_count, width, stop)


def _run_single(kernel: _Kernel, batch: tuple[int, ...], arrays: Sequence[Any]) -> Any:
    return _unflatten_batch(_run_chunks(kernel, arrays), batch)


@use_tracing_config()
def _run_traced(kernel: _Kernel, batch: tuple[int, ...], arrays: Sequence[Any]) -> Any:
    return _run_sharded(kernel, batch, sharding.find_placement(arrays, kernel.is_batched), arrays)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run_sharded(
    kernel: _Kernel, batch: tuple[int, ...], placement: Any, arrays: Sequence[Any]
) -> Any:
    local = functools.partial(
        sharding.call_as_one_device, functools.partial(_run_composable, kernel)
    )
    results = placement.map_devices(local, arrays) if placement else local(arrays)
    return _unflatten_batch(results, batch)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _run_composable(kernel: _Kernel, arrays: Sequence[Any]) -> Any:
    call = jax.custom_batching.custom_vmap(functools.partial(_run_chunks, kernel))

    @call.def_vmap
    def join_batches(axis_size: int, is_mapped: Sequence[Any], arrays: Sequence[Any]) -> Any:
        """A caller's `vmap` joins the batch, in place of wrapping a second one around it."""
        expanded = [
            jnp.expand_dims(x, [axis for axis, flag in enumerate(flags) if not flag])
            for x, *flags in zip(arrays, is_mapped[0], kernel.is_batched, strict=True)
        ]
        batch, flags, arrays = _flatten_batch(expanded, [2] * len(expanded))
        results = _run_traced(replace(kernel, is_batched=flags), batch, arrays)
        return results, jax.tree.map(lambda _: True, results)

    return call(list(arrays))


@functools.partial(_run_composable.defjvp, symbolic_zeros=True)
@use_tracing_config()
def _differentiate_runs(kernel: _Kernel, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """Under `jax.vmap`, which keeps the custom derivative rules of the function."""
    (arrays,), axes = primals, tuple(0 if flag else None for flag in kernel.is_batched)
    nonzero = {i: x for i, x in enumerate(tangents[0]) if not isinstance(x, SymbolicZero)}

    def compute_runs(perturbed: dict[int, Array]) -> Any:
        arguments = [perturbed.get(index, x) for index, x in enumerate(arrays)]
        return jax.vmap(kernel.compute_run, axes, axis_size=kernel.count_runs(arrays))(*arguments)

    return jax.jvp(compute_runs, [{index: arrays[index] for index in nonzero}], [nonzero])


def _run_threaded(kernel: _Kernel, arrays: Sequence[Any], work: int, total_work: Any) -> Any:
    """In batch slices of one size, so that a new run count compiles nothing. A GPU has a few."""
    run_count, width = kernel.count_runs(arrays), kernel.width
    if is_cpu():
        arrays = kernel.map_batched(np.asarray, arrays)
        size = width * max(_WORK_PER_SLICE // (width * work), 2)
    else:
        size = choose_gpu_width(run_count, width)

    def slice_arrays(start: int) -> list[Any]:
        parts = kernel.map_batched(
            lambda x: _pad_runs(x[start : start + size], size, width), arrays
        )
        return [*parts, np.asarray(min(run_count - start, size))]

    *parts, stop = first_slice = slice_arrays(0)
    options, starts = tiers.SINGLE_THREAD_OPTIONS, range(size, run_count, size)
    compute_slice = compile_call(_run_chunks, (kernel, parts, stop), total_work, options)
    first = compute_slice(first_slice)
    if not is_cpu():
        later = (compute_slice(slice_arrays(start)) for start in starts)
        return jax.tree.map(lambda *parts: jnp.concatenate(parts)[:run_count], first, *later)

    def store_slice(start: int, results: Any) -> None:
        for output, part in zip(jax.tree.leaves(outputs), jax.tree.leaves(results), strict=True):
            output[start : start + size] = np.asarray(part)[: run_count - start]

    outputs = jax.tree.map(lambda x: allocate_aligned((run_count, *x.shape[1:]), x.dtype), first)
    with ThreadPool(count_cores()) as threads:  # One XLA loop uses one core.
        later = threads.map(lambda i: store_slice(i, compute_slice(slice_arrays(i))), starts)
        store_slice(0, first)
        list(later)
    return outputs


def _pad_runs(part: Any, size: int, width: int) -> Any:
    """To `size` runs. The last repeats to the end of its chunk, so every computed lane is valid."""
    if len(part) == size:
        return part
    if not isinstance(part, np.ndarray):
        return jnp.take(part, np.arange(size), axis=0, mode="clip")
    padded = np.zeros((size, *part.shape[1:]), part.dtype)
    padded[: len(part)], padded[len(part) : len(part) + width] = part, part[-1]
    return padded


def call_on_whole_batch(function: Callable[[Array, Any], Any], per_run: Array, shared: Any) -> Any:
    """`function(per_run[None], shared)`, which under `vmap` is called once, with all the runs.

    Each array of the result starts with the batch axis, or is the same for all runs.
    """
    traces = []

    def compute_single(per_run: Array, shared: Any) -> list[Any]:
        traces.append(split_tree(function(per_run[None], shared)))
        return traces[-1][0]

    def compute_batch(_: int, is_mapped: Any, per_run: Array, shared: Any) -> tuple[Any, Any]:
        if any(jax.tree.leaves(is_mapped[1])):  # The runs belong to different points of a grid.
            axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_mapped))
            return jax.vmap(compute_single, axes)(per_run, shared), [True] * len(traces[0][0])
        arrays = split_tree(function(per_run, shared))[0]
        flags = [x.shape != single.shape for x, single in zip(arrays, traces[0][0], strict=True)]
        return [x[:, None] if flag else x for x, flag in zip(arrays, flags, strict=True)], flags

    call = jax.custom_batching.custom_vmap(compute_single)
    call.def_vmap(compute_batch)
    results = call(per_run, shared)
    return traces[0][1].combine(results)
