"""Trace a function of one run, and choose its chunk and block sizes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr
from jax.extend.random import threefry2x32_p
from jaxtyping import Array, Int, PRNGKeyArray

from nljax._backend import cache
from nljax._backend.analysis import Analysis, analyze_value
from nljax._backend.compilation import trace_function
from nljax._backend.device import choose_chunk_width, floor_power_of_two, is_cpu
from nljax._backend.fingerprint import Fingerprinter
from nljax._backend.trees import Static, split_tree
from nljax.montecarlo.summary import Record

_WORK_PER_BLOCK = 2**29
"""In units of `Analysis.work`. That is 5 to 200 ms, which amortizes the overhead of a call."""

_MAX_WORK_PER_CHUNK = 2**30
"""Under a second on a CPU. Wider chunks would balance badly, and waste lanes in small jobs."""

MAX_CHUNKS = 128


class BlockSizes(NamedTuple):
    width: int
    """The runs in a chunk, which are vectorized."""
    chunk_count: int
    """The chunks in a block, which is one compiled call."""

    @property
    def run_count(self) -> int:
        return self.width * self.chunk_count


def is_data(leaf: Any) -> bool:
    """Whether a leaf of the arguments may change from point to point without a new trace."""
    if isinstance(leaf, jax.Array):
        return not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return isinstance(leaf, np.ndarray | np.number)


def get_data(arguments: Any) -> list[np.ndarray]:
    """As NumPy arrays, since unpickling a JAX array would start JAX on a cluster's scheduler."""
    return [np.asarray(leaf) for leaf in jax.tree.leaves(arguments) if is_data(leaf)]


def derive_run_key(seed: Int[Array, ""], run: Int[Array, ""]) -> PRNGKeyArray:
    """`jax.random.fold_in(jax.random.key(seed), run)`, which would repeat after 2³² runs."""
    words = (word.astype(jnp.uint32) for x in (seed, run) for word in (x >> 32, x))
    return jax.random.wrap_key_data(jnp.stack(threefry2x32_p.bind(*words)), impl="threefry2x32")


class Trial(NamedTuple):
    """A function `(arguments, run) -> Record`, for arguments of one structure and shape."""

    function: Callable[[Any, Array], Record]
    static: Static
    specs: tuple[tuple[Any, ...], ...]
    """The shape and dtype of each data leaf, and last of the run's number."""
    choose_sizes: Callable[[], BlockSizes] | None
    """Overrides the sizes that the analysis implies. It is called on the worker's device."""

    @classmethod
    def from_function(
        cls,
        function: Callable[[Any, Array], Record],
        arguments: Any,
        choose_sizes: Callable[[], BlockSizes] | None = None,
    ) -> "Trial":
        data, static = split_tree((arguments, np.zeros((), int)), is_data)
        return cls(function, static, tuple((x.shape, x.dtype) for x in data), choose_sizes)

    def trace_program(self) -> "Program":
        """A user's function is always retraced, so that the program reflects changed globals."""
        trace = functools.cache(self._trace_records)
        specs = [(shape, str(dtype)) for shape, dtype in self.specs]
        key = Fingerprinter().compute_key((self.function, *self.static, specs))
        layout, analysis = cache.memoize_on_disk(
            key, lambda: (trace()[1], analyze_value(trace()[0]))
        )
        return Program(self, lambda: trace()[0], layout, analysis)

    def _trace_records(self) -> tuple[Jaxpr, Record]:
        def compute_record(arguments: Any, run: Array) -> tuple[Record, Record]:
            record = jax.tree.map(jnp.asarray, self.function(arguments, run))
            layout = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), record)
            return _flatten_record(Record(*map(jax.tree.leaves, record))), layout

        traced, result = trace_function(compute_record, self.static, self.specs)
        return traced.lojax.jaxpr, result.combine(traced.out_info)[1]


@jax.jit
def _flatten_record(record: Record) -> Record:
    def concatenate_arrays(arrays: list[Array]) -> Array:
        return jnp.concatenate([np.zeros(0), *(x.ravel() for x in arrays)], dtype=float)

    return Record(*map(concatenate_arrays, record))


class Program(NamedTuple):
    trial: Trial
    get_jaxpr: Callable[[], Jaxpr]
    """The jaxpr maps the data leaves and a run's number to a vector for each record field."""
    layout: Record
    """The shapes in a record."""
    analysis: Analysis

    def choose_sizes(self) -> BlockSizes:
        """For this process's device."""
        if self.trial.choose_sizes:
            return self.trial.choose_sizes()
        work, width = self.analysis.work + 1, choose_chunk_width(self.analysis.max_size)
        if is_cpu():
            width = min(width, floor_power_of_two(_MAX_WORK_PER_CHUNK // work))
        chunk_count = floor_power_of_two(_WORK_PER_BLOCK // (work * width))
        return BlockSizes(width, min(chunk_count, MAX_CHUNKS))
