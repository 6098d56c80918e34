"""The record of one run, and the mergeable summary of many."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from nljax.montecarlo.histograms import Histograms, Span
from nljax.montecarlo.moments import Moments
from nljax.montecarlo.sorted_keys import SortedKeys

QUANTILE_LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)


class Record(NamedTuple):
    """One run's output. Each field is a pytree of arrays, and selects how they are reduced."""

    totals: Any = None
    """Summed over runs; NaN propagates."""
    moments: Any = None
    """Each entry's mean and variance, without the runs in which it is NaN."""
    coarse: Any = None
    """Quantiles within 1.6%, from fixed bins. Few of those fill, which suits large grids."""
    fine: Any = None
    """Quantiles from bins that adapt to the range of the values."""
    kept: Any = None
    """Returned unreduced, for the first runs."""

    def count_entries(self) -> "Record":
        return Record(*(sum(leaf.size for leaf in jax.tree.leaves(field)) for field in self))


class Summary(NamedTuple):
    """Of a range of runs, with each record field as one vector. The field order is stored."""

    totals: Float[np.ndarray, " T"]
    moments: Moments
    coarse: Histograms
    fine: Histograms
    kept: Float[np.ndarray, " values"]
    """In run-major order."""

    @classmethod
    def make_empty(cls, layout: Record) -> "Summary":
        sizes, no_bins = layout.count_entries(), np.zeros(0, int)
        return cls(
            np.zeros(sizes.totals),
            Moments.make_empty(sizes.moments),
            Histograms(Span.make_full(sizes.coarse), no_bins, no_bins),
            Histograms(Span.make_empty(sizes.fine), no_bins, no_bins),
            np.zeros(0),
        )

    def merge_with(self, later: "Summary") -> "Summary":
        return Summary(
            self.totals + later.totals,
            self.moments.merge_with(later.moments),
            self.coarse.merge_with(later.coarse),
            self.fine.merge_with(later.fine),
            np.append(self.kept, later.kept),
        )

    def to_bytes(self) -> bytes:
        """The arrays' lengths and then their entries, 8 little-endian bytes each, compressed."""
        arrays = jax.tree.leaves(self)
        words = np.concatenate([list(map(len, arrays)), *(x.view(np.int64) for x in arrays)])
        return zlib.compress(words.astype("<i8").tobytes(), 1)

    @classmethod
    def from_bytes(cls, packed: bytes) -> "Summary":
        templates, structure = jax.tree.flatten(cls.make_empty(Record()))
        words = np.frombuffer(zlib.decompress(packed), "<i8").astype(np.int64)
        lengths, entries = np.split(words, [len(templates)])
        arrays = zip(np.split(entries, lengths.cumsum()[:-1]), templates, strict=True)
        return jax.tree.unflatten(structure, [x.view(like.dtype) for x, like in arrays])


class GridSummary(NamedTuple):
    """Of all the runs at several points. Every array starts with an axis of points."""

    totals: Float[np.ndarray, "P T"]
    moments: Moments
    coarse: SortedKeys
    fine: SortedKeys
    kept: Float[np.ndarray, "P runs E"]

    def compute_statistics(self) -> Record:
        """In the flat form that `unflatten_statistics` takes."""
        coarse, fine = (x.compute_quantiles(QUANTILE_LEVELS) for x in (self.coarse, self.fine))
        return Record(self.totals, self.moments, coarse, fine, self.kept)

    def split_points(self) -> list[Summary]:
        moments = map(Moments, *self.moments)
        histograms = self.coarse.build_histograms(), self.fine.build_histograms()
        return list(map(Summary, self.totals, moments, *histograms, map(np.ravel, self.kept)))


def compute_statistics(summaries: Sequence[Summary], layout: Record) -> Record:
    """Of points that have equally many kept runs, in the flat form of `unflatten_statistics`."""
    totals, moments, coarse, fine, kept = zip(*summaries, strict=True)
    point_count, kept_size = len(summaries), layout.count_entries().kept

    def compute_quantiles(parts: Sequence[Histograms], interpolate: bool) -> np.ndarray:
        quantiles = Histograms.from_parts(parts).compute_quantiles(QUANTILE_LEVELS, interpolate)
        return quantiles.reshape(point_count, -1, len(QUANTILE_LEVELS))

    return Record(
        np.array(totals),
        Moments(*np.stack(moments, axis=1)),
        compute_quantiles(coarse, interpolate=False),
        compute_quantiles(fine, interpolate=True),
        np.reshape(kept, (point_count, len(kept[0]) // max(kept_size, 1), kept_size)),
    )


def unflatten_statistics(flat: Record, layout: Record) -> Record:
    """Statistics in the structure of a trial's records, with a leading axis of points.

    `flat` has the axes (points, entries) for totals and moments, (points, entries, levels) for
    quantiles, and (points, runs, entries) for kept runs. The result has a `Moments` for each array.
    """

    def unflatten_quantiles(quantiles: np.ndarray, layout: Any) -> Any:
        by_level = _unflatten_entries(quantiles.swapaxes(1, 2), layout)
        return jax.tree.map(lambda x: np.moveaxis(x, 1, -1), by_level)

    kept = _unflatten_entries(flat.kept, layout.kept)
    return Record(
        _unflatten_entries(flat.totals, layout.totals),
        jax.tree.map(Moments, *(_unflatten_entries(x, layout.moments) for x in flat.moments)),
        unflatten_quantiles(flat.coarse, layout.coarse),
        unflatten_quantiles(flat.fine, layout.fine),
        jax.tree.map(lambda values, leaf: values.astype(leaf.dtype), kept, layout.kept),
    )


def _unflatten_entries(values: Float[np.ndarray, "*batch entries"], layout: Any) -> Any:
    leaves, structure = jax.tree.flatten(layout)
    parts = np.split(values, np.cumsum([leaf.size for leaf in leaves], dtype=int), axis=-1)
    shapes = (values.shape[:-1] + leaf.shape for leaf in leaves)
    return jax.tree.unflatten(structure, map(np.reshape, parts, shapes))
