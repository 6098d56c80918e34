"""Quantiles of few runs at many points, from sorted keys.

A histogram has `BINS` entries however few runs it holds. Sorting the runs' keys gives the same
quantiles at a cost that is proportional to the runs.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Integer

from nljax.montecarlo.histograms import BINS, MAX_DROPPED_BITS, Histograms, Span, compute_keys


def encode_values(
    values: Float[Array, "H W"], is_counted: Bool[Array, " W"], dtype: np.dtype
) -> Integer[Array, "H W"]:
    """Sort keys: full in int64, or coarse bins in int16. A missing value gets the largest key."""
    keys = compute_keys(values) >> (0 if dtype == np.int64 else MAX_DROPPED_BITS)
    return jnp.where(is_counted & ~jnp.isnan(values), keys, jnp.iinfo(dtype).max).astype(dtype)


class SortedKeys(NamedTuple):
    keys: Integer[np.ndarray, "P H runs"]
    """Ascending along the last axis, as `encode_values` gives them or in a wider dtype."""

    @classmethod
    def from_unsorted(cls, keys: Integer[np.ndarray, "P H runs"]) -> "SortedKeys":
        # NumPy's vectorized sort needs 32 bits, except on processors with AVX-512.
        keys = np.array(keys, np.promote_types(keys.dtype, np.int32), order="C")
        keys.sort()
        return cls(keys)

    def compute_quantiles(self, levels: Sequence[float]) -> Float[np.ndarray, "P H level"]:
        """Equal to `Histograms.compute_quantiles` on the same values; interpolated if full keys."""
        if not self.keys.size:
            return np.zeros((*self.keys.shape[:2], len(levels)))
        counts = self._count_values()
        ranks = np.ceil(np.multiply(levels, counts)).astype(int)
        span, keys, fraction = self._get_span(counts), self._take_keys(ranks - 1), 0.5
        dropped_bits = span.dropped_bits
        bin_starts = keys >> dropped_bits << dropped_bits
        if not self._is_coarse:
            edges = np.concatenate([bin_starts, bin_starts + (1 << dropped_bits)], axis=-1)
            before, through = np.split(self._count_below(edges), 2, axis=-1)
            fraction = (ranks - before - 0.5) / np.maximum(through - before, 1)
        return np.where(counts > 0, span.interpolate_value(bin_starts, fraction), np.nan)

    def build_histograms(self) -> list[Histograms]:
        """One `Histograms` for each point, for a checkpoint."""
        (point_count, entries, run_count), counts = self.keys.shape, self._count_values()
        span, is_present = self._get_span(counts), np.arange(run_count) < counts
        first_bins = BINS * np.arange(point_count * entries).reshape(counts.shape)
        bins = first_bins + span.find_bins(self._take_keys(np.arange(run_count)[None, None]))
        indices, sizes = np.unique(bins[is_present], return_counts=True)
        bounds = np.searchsorted(indices, entries * BINS * np.arange(point_count + 1))
        indices %= max(entries * BINS, 1)
        return [
            Histograms(span.select_rows((point, ..., 0)), indices[start:stop], sizes[start:stop])
            for point, (start, stop) in enumerate(itertools.pairwise(bounds))
        ]

    @property
    def _is_coarse(self) -> bool:
        return self.keys.dtype != np.int64

    @property
    def _row_starts(self) -> Int[np.ndarray, "P H 1"]:
        """In the flattened keys."""
        *rows, run_count = self.keys.shape
        return np.arange(0, self.keys.size, run_count).reshape(*rows, 1)

    def _take_keys(self, ranks: Int[np.ndarray, "#P #H n"]) -> Int[np.ndarray, "P H n"]:
        """As full keys. A missing value, or a rank of −1, gives an arbitrary key."""
        keys = self.keys.take(self._row_starts + ranks).astype(np.int64)
        max_key = Span.make_full(1).high
        return keys << MAX_DROPPED_BITS if self._is_coarse else np.minimum(keys, max_key)

    def _count_values(self) -> Int[np.ndarray, "P H 1"]:
        missing = np.iinfo(np.int16 if self._is_coarse else np.int64).max
        return self._count_below(np.full((*self.keys.shape[:2], 1), missing))

    def _get_span(self, counts: Int[np.ndarray, "P H 1"]) -> Span:
        if self._is_coarse:
            return Span(*(np.broadcast_to(end, counts.shape) for end in Span.make_full(1)))
        ends = self._take_keys(0 * counts), self._take_keys(counts - 1)
        return Span(*np.where(counts > 0, ends, np.reshape(Span.make_empty(1), (2, 1, 1, 1))))

    def _count_below(self, thresholds: Int[np.ndarray, "P H n"]) -> Int[np.ndarray, "P H n"]:
        """`np.searchsorted` in every row, as a binary search of all rows at once."""
        row_starts, remaining = self._row_starts, self.keys.shape[-1]
        first = row_starts + np.zeros_like(thresholds)
        while remaining > 1:  # The answer lies between `first` and `first + remaining`.
            half = remaining // 2
            first += half * (self.keys.take(first + half) < thresholds)
            remaining -= half
        return first - row_starts + (self.keys.take(first) < thresholds)
