"""Quantiles in constant memory, from histograms that merge exactly.

A float's bits, read as an integer, increase with its logarithm. So dropping the low bits gives
log-spaced bins, and dropping one more merges them in pairs. A histogram drops the fewest bits that
fit its `Span` into `BINS`. A bin's width is then at most 1/32 of its values, and far less where
they lie close together.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Integer

from nljax._backend.device import materialize_on_cpu
from nljax._backend.segments import IN_BOUNDS

BINS = 2**14

_MIN_BITS = (1023 - 128) << 52
"""The bits of 2⁻¹²⁸. Smaller magnitudes count as 0, and those above 2¹²⁸ as infinite."""

_KEY_COUNT = 2**60
"""The number of floats of each sign between 2⁻¹²⁸ and 2¹²⁸."""

MAX_DROPPED_BITS = 47
"""The bits to drop so that all keys fit: 2·2⁶⁰ / 2⁴⁷ = `BINS`."""


def compute_keys(values: Float[Array, "*shape"]) -> Int[Array, "*shape"]:
    """Integer keys with the same ordering as `values`."""
    magnitude = jnp.clip(
        lax.bitcast_convert_type(abs(values), jnp.int64) - _MIN_BITS, 0, _KEY_COUNT - 1
    )
    return jnp.where(values < 0, -1 - magnitude, magnitude)


def _decode_keys(keys: Int[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    magnitude, one_bin = np.where(keys < 0, -1 - keys, keys), 1 << MAX_DROPPED_BITS
    ends = [magnitude < one_bin, magnitude >= _KEY_COUNT - one_bin]
    values = np.select(ends, [0, np.inf], (magnitude + _MIN_BITS).view(float))
    return np.where(keys < 0, -values, values)


class Span(NamedTuple):
    """The minimum and maximum key of each histogram, which determine its bins."""

    low: Int[Any, "*rows"]
    high: Int[Any, "*rows"]

    @classmethod
    def make_full(cls, row_count: int) -> "Span":
        return cls(np.full(row_count, -_KEY_COUNT), np.full(row_count, _KEY_COUNT - 1))

    @classmethod
    def make_empty(cls, row_count: int) -> "Span":
        return cls(*reversed(cls.make_full(row_count)))

    @property
    def _namespace(self) -> Any:
        return np if isinstance(self.low, np.ndarray) else jnp

    @property
    def dropped_bits(self) -> Int[Any, "*rows"]:
        """With one spare bit, since `low` and `high` may lie anywhere within their bins."""
        width = self._namespace.maximum(self.high - self.low, 0)
        bits = (width.astype(float).view(np.int64) >> 52) - 1022
        return (bits - (BINS.bit_length() - 2)).clip(0, MAX_DROPPED_BITS)

    def merge_with(self, other: "Span") -> "Span":
        xp = other._namespace
        return Span(xp.minimum(self.low, other.low), xp.maximum(self.high, other.high))

    def select_rows(self, index: Any) -> "Span":
        return Span(self.low[index], self.high[index])

    def find_bins(self, keys: Int[Any, "..."]) -> Int[Any, "..."]:
        """Indices wrap modulo `BINS`, so a wider span moves no count until it drops more bits."""
        return (keys >> self.dropped_bits) & (BINS - 1)

    def get_first_keys(self, bins: Int[Any, "..."]) -> Int[Any, "..."]:
        dropped_bits = self.dropped_bits
        low_bin = self.low >> dropped_bits
        return (low_bin + ((bins - low_bin) & (BINS - 1))) << dropped_bits

    def interpolate_value(
        self, bin_starts: Int[np.ndarray, "..."], fraction: Any
    ) -> Float[np.ndarray, "..."]:
        """The value at `fraction` of the way through each bin, which is given by its first key."""
        keys = bin_starts + np.ldexp(fraction, self.dropped_bits).astype(int)
        return _decode_keys(keys.clip(self.low, self.high))


class DenseHistograms(NamedTuple):
    """Histograms with all `BINS` counts, as a device accumulates them."""

    span: Span
    counts: Integer[Any, "H bins"]

    @classmethod
    def make_empty(cls, span: Span) -> "DenseHistograms":
        return cls(span, jnp.zeros((len(span.low), BINS), jnp.int32))

    def add_values(self, values: Float[Array, "H R"], mask: Bool[Array, " R"]) -> "DenseHistograms":
        """`values` must lie within the span."""
        bins = self.span.select_rows(np.s_[:, None]).find_bins(compute_keys(values))
        return self._replace(counts=_scatter_add(self.counts, bins, mask & ~jnp.isnan(values)))

    def widen_span(self, values: Float[Array, "H R"], mask: Bool[Array, " R"]) -> "DenseHistograms":
        """Extend the span to include `values`, and rebin if that drops more bits."""
        keys, is_valid, empty = compute_keys(values), mask & ~jnp.isnan(values), Span.make_empty(1)
        low, high = jnp.where(is_valid, keys, empty.low), jnp.where(is_valid, keys, empty.high)
        span = self.span.merge_with(Span(low.min(1), high.max(1)))

        def rebin_counts(counts: Array) -> Array:
            keys = self.span.select_rows(np.s_[:, None]).get_first_keys(jnp.arange(BINS))
            bins = span.select_rows(np.s_[:, None]).find_bins(keys)
            return _scatter_add(jnp.zeros_like(counts), bins, counts)

        is_filled = self.span.low <= self.span.high
        needs_rebin = (is_filled & (span.dropped_bits != self.span.dropped_bits)).any()
        return DenseHistograms(span, lax.cond(needs_rebin, rebin_counts, lambda c: c, self.counts))


def _scatter_add(counts: Array, bins: Int[Array, "H n"], weights: Array) -> Array:
    indices = bins.astype(jnp.int32) + BINS * np.arange(len(bins), dtype=np.int32)[:, None]
    indices, weights = materialize_on_cpu((indices, weights.astype(counts.dtype)))
    return counts.ravel().at[indices].add(weights, **IN_BOUNDS).reshape(counts.shape)


class Histograms(NamedTuple):
    """Sparse histograms, for merging and storage: the flat indices and counts of nonempty bins."""

    span: Span
    indices: Int[np.ndarray, " filled"]
    counts: Int[np.ndarray, " filled"]

    @classmethod
    def from_dense(cls, dense: DenseHistograms) -> "Histograms":
        counts = np.asarray(dense.counts).ravel()
        indices = np.flatnonzero(counts != 0)
        return cls(Span(*map(np.asarray, dense.span)), indices, counts[indices].astype(int))

    @classmethod
    def from_parts(cls, parts: Sequence["Histograms"]) -> "Histograms":
        """Concatenate `parts` that have equally many histograms."""
        spans, indices, counts = zip(*parts, strict=True)
        indices = [x + part * len(spans[0].low) * BINS for part, x in enumerate(indices)]
        return cls(Span(*np.hstack(spans)), np.concatenate(indices), np.concatenate(counts))

    def merge_with(self, other: "Histograms") -> "Histograms":
        if not len(self.indices) or not len(other.indices):
            return self if len(self.indices) else other
        span = self.span.merge_with(other.span)
        indices = np.append(self._rebin_indices(span), other._rebin_indices(span))
        order = np.argsort(indices, kind="stable")  # Fast, since both halves are sorted.
        indices, counts = indices[order], np.append(self.counts, other.counts)[order]
        run_starts = np.flatnonzero(np.diff(indices, prepend=-1))
        return Histograms(span, indices[run_starts], np.add.reduceat(counts, run_starts))

    def _rebin_indices(self, span: Span) -> Int[np.ndarray, " filled"]:
        if np.array_equal(span.dropped_bits, self.span.dropped_bits):
            return self.indices
        rows, bins = np.divmod(self.indices, BINS)
        keys = self.span.select_rows(rows).get_first_keys(bins)
        return rows * BINS + span.select_rows(rows).find_bins(keys)

    def compute_quantiles(self, levels: Sequence[float], interpolate: bool) -> Float[Any, "H Q"]:
        """The inverse of the empirical CDF at `levels`: at its bin's centre, or interpolated."""
        all_rows = np.arange(len(self.span.low))[:, None]
        if not len(self.indices):
            return np.full((len(all_rows), len(levels)), np.nan)
        rows, bins = np.divmod(self.indices, BINS)
        low_bin = self.span.find_bins(self.span.low)[rows]
        order = np.argsort(rows * BINS + ((bins - low_bin) & (BINS - 1)), kind="stable")
        bins, counts = bins[order], self.counts[order]

        # All histograms are searched as one, so ranks count from the first one's start.
        cumulative, span = np.append(0, counts.cumsum()), self.span.select_rows(np.s_[:, None])
        start, end = (cumulative[np.searchsorted(rows, x)] for x in (all_rows, all_rows + 1))
        ranks = start + np.ceil(np.multiply(levels, end - start))
        index = np.searchsorted(cumulative, ranks) - 1
        fraction = (ranks - cumulative[index] - 0.5) / counts[index] if interpolate else 0.5
        values = span.interpolate_value(span.get_first_keys(bins[index]), fraction)
        return np.where(end > start, values, np.nan)
