"""Attack counts: a multinomial as a binary tree of binomials."""

from __future__ import annotations

from typing import Annotated, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt64

from nljax import checks
from nljax._backend.batching import ChunkWidth, map_runs
from nljax._backend.compilation import cached_jit
from nljax._backend.device import choose_chunk_width, floor_power_of_two, require_memory
from nljax.checks import Numbers
from nljax.choice.attacker import (
    Attacker,
    compute_validated_log_probs,
    get_batch_shape,
    require_attacker,
)
from nljax.choice.model import is_nested_logit
from nljax.sampling.binomial import compute_quantile
from nljax.sampling.uniform import create_stream, sample_uniform


def sample(
    key: PRNGKeyArray,
    model: Attacker,
    coverage: Annotated[Any, "... N"],
    samples: Annotated[Numbers, "#K"],
    runs: int | float | None = None,
) -> Int[Array, "... N"]:
    """Exact multinomial counts of `samples` attacks against each coverage.

    `samples` is one number or one per coverage, from 1 to 10¹². The result has the shape of
    `model.probs(coverage)`, behind a first axis of `runs` if that is given. Run r depends on
    the key and r alone, so asking for more runs leaves the earlier ones as they were.
    An attacker with NaN in it, such as a failed fit's, or a traced `samples` below 1,
    gets counts of −1.
    """
    checks.check_key(key)
    model = require_attacker(model, "sample")
    if is_nested_logit(model):
        probs = model.probs(coverage)
    else:
        probs = jnp.exp(compute_validated_log_probs(model, checks.copy_as_arrays(coverage)))
    coverage_shape = probs.shape[len(get_batch_shape(model)) : -1]
    attacks = checks.check_integers("samples", samples, 1, checks.MAX_SAMPLES)
    if attacks.shape not in ((), (1,), coverage_shape):
        raise ValueError(
            f"samples must be one number, or one per coverage, but its shape is {attacks.shape}."
        )
    if runs is None:
        run_indices = np.zeros((), int)
    else:
        runs = checks.check_count("runs", runs)
        hint = "ask for fewer, or use study, whose memory is flat"
        require_memory(f"{runs:,} runs of {probs.size:,} counts", runs * (probs.size + 1), hint)
        # Under `jit`, `np.arange` would become a constant of the program.
        run_indices = (np if checks.is_concrete(probs) else jnp).arange(runs)
    shared = Multinomials.from_probs(key, probs, attacks), ChunkWidth()
    width = choose_chunk_width(probs.size)
    return map_runs(_sample_checked_run, shared, run_indices, run_indices.ndim, width, probs.size)


class Multinomials(NamedTuple):
    """The state that all runs share. Each row of the probabilities is one multinomial."""

    stream: UInt64[Array, ""]
    branch_probs: Float[Array, "N 2 K"]
    samples: Int[Array, " K"]
    invalid: Any
    """In the shape of one run's counts."""

    @staticmethod
    @cached_jit()
    def from_probs(key: PRNGKeyArray, probs: Float[Array, "... N"], samples: Any) -> Multinomials:
        samples = jnp.broadcast_to(samples.squeeze(), probs.shape[:-1])
        invalid = jnp.isnan(probs) | (samples < 1)[..., None]
        # Rows are in column-major order, which determines each row's random counters.
        rows = lax.stop_gradient(probs).T.reshape(probs.shape[-1], -1)
        stream, branch_probs = create_stream(key), compute_branch_probs(rows)
        return Multinomials(stream, branch_probs, samples.T.ravel(), invalid)

    def sample_run(self, run: Int[Array, ""]) -> Float[Array, "... N"]:
        """The counts of the run with index `run`. The arguments must be valid."""
        shared, size = (self, ChunkWidth()), self.invalid.size
        return map_runs(_sample_unchecked_run, shared, run, 0, choose_chunk_width(size), size)


def _sample_unchecked_run(shared: tuple[Multinomials, int], run: Int[Array, ""]) -> Array:
    (stream, branch_probs, samples, invalid), chunk_width = shared
    return draw_counts(stream, branch_probs, samples, run, chunk_width).reshape(invalid.T.shape).T


def _sample_checked_run(shared: tuple[Multinomials, int], run: Int[Array, ""]) -> Array:
    return jnp.where(shared[0].invalid, -1, _sample_unchecked_run(shared, run)).astype(int)


def split_attacks(samples: Any, share: Float[np.ndarray, "... K"]) -> Int[np.ndarray, "... K"]:
    """An integer attack count for each coverage, with a mean of about `samples`."""
    attacks = np.expand_dims(samples, -1) * (share.shape[-1] * share)
    return np.maximum(np.round(attacks), 1).astype(int)


def compute_branch_probs(probs: Float[Array, "N K"]) -> Float[Array, "N 2 K"]:
    """For each target, the probabilities that an attack at its parent moves to it, or stays.

    Target t's parent is t without its highest bit. Both are stored, since 1 − p loses all precision
    when p is near 1.
    """
    mass, levels = probs, []
    while len(mass) > 1:
        parents, children = jnp.split(mass, [floor_power_of_two(len(mass) - 1)])
        levels.insert(0, jnp.stack([children, parents[: len(children)]], 1))
        mass = parents + jnp.pad(children, [(0, len(parents) - len(children)), (0, 0)])
    pairs = jnp.concatenate([jnp.zeros((1, 2, probs.shape[1])), *levels])
    total = pairs[:, :1] + pairs[:, 1:]
    return jnp.where(total > 0, pairs / total, 0)


def draw_counts(
    stream: UInt64[Array, ""],
    branch_probs: Float[Array, "N 2 K"],
    samples: Int[Array, " K"],
    run: Int[Array, ""],
    chunk_width: int = 1,
) -> Float[Array, "N K"]:
    """One run's counts, from one uniform number for each.

    For a small `chunk_width`, a block of a level's targets is drawn at once, with the same result.
    """
    target_count, _, coverage_count = branch_probs.shape
    first_counter = (run * coverage_count + jnp.arange(coverage_count)) * target_count
    max_size = 4 * choose_chunk_width(1) // (coverage_count * chunk_width)
    block_size = floor_power_of_two(min(max_size, target_count // 8))
    branch_probs = jnp.pad(branch_probs, [(0, -target_count % block_size), (0, 0), (0, 0)])
    top_starts = [1 << level for level in range(block_size.bit_length() - 1)]
    starts = [*top_starts, *range(block_size, target_count, block_size)]
    offsets = jnp.array([(start, start - floor_power_of_two(start)) for start in starts], int)

    def draw_block(step: Array, counts: Array) -> Array:
        start, parent = lax.dynamic_index_in_dim(offsets, step, keepdims=False)
        # The top levels are narrower than a block, and the parents past their end have 0 trials.
        trials = lax.dynamic_slice_in_dim(counts, parent, block_size)
        p, q = jnp.unstack(lax.dynamic_slice_in_dim(branch_probs, start, block_size), axis=1)
        u = sample_uniform(stream, first_counter + start + jnp.arange(block_size)[:, None])
        flipped = p > q
        minority = compute_quantile(jnp.where(flipped, 1 - u, u), trials, jnp.minimum(p, q))
        drawn = jnp.where(flipped, trials - minority, minority)
        counts = lax.dynamic_update_slice_in_dim(counts, trials - drawn, parent, 0)
        return lax.dynamic_update_slice_in_dim(counts, drawn, start, 0)

    counts = jnp.zeros((len(branch_probs), coverage_count)).at[0].set(samples)
    return lax.fori_loop(0, len(starts), draw_block, counts)[:target_count]
