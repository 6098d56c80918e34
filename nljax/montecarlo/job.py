"""The engine's input: programs, their arguments at each point, and a range of runs."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from nljax._backend.tiers import skips_optimization
from nljax.montecarlo.lanes import Workload
from nljax.montecarlo.levels import Index, group_by_kind
from nljax.montecarlo.summary import Summary
from nljax.montecarlo.trial import Program, get_data

MAX_POINTS = 10**6

_STATISTICS, _COPIES = 9, 3
"""A measure's entry has four statistics and five quantiles, which are held in three copies."""

_ENTRIES_PER_WORK = 2**8
"""`Analysis.work` counts every intermediate entry: about this many per unit of the tiers' work."""


class Identity(NamedTuple):
    """What a checkpoint must share with a job for the job to resume from it."""

    settings: Mapping[str, Any]
    """All arguments that determine the result, except the number of runs; JSON-serializable."""
    revisions: Mapping[str, int] | None = None
    """Of the functions that `settings` names. None if only a digest can identify the programs."""
    decode_legacy: Callable[[bytes], Summary] | None = None
    """Decodes a summary of checkpoint formats 1 and 2, if those could hold this job."""
    upgrade_settings: Mapping[str, Callable[[Any], Any]] | None = None
    """By setting name, a function that converts a stored value to the current form."""


class Job(NamedTuple):
    """The same runs at each of several points. Points of one kind share a program."""

    programs: Sequence[Program]
    kinds: Int[np.ndarray, " points"]
    """Each point's index in `programs`."""
    get_arguments: Callable[[Index], Any]
    """Of one point. For a vector of points, the data leaves that vary get a first axis."""
    runs: range
    keep: int = 0
    """Runs with a lower number are kept."""
    unoptimized: bool = False
    """Whether the job is so small that optimizing its code would take longer than it saves."""

    @property
    def point_count(self) -> int:
        return len(self.kinds)

    @property
    def numbers_per_point(self) -> int:
        """An upper bound, for the statistics of its measures and its kept runs."""
        kept_runs = len(self.runs[: self.keep])
        sizes = (program.layout.count_entries() for program in self.programs)
        return _COPIES * max(_STATISTICS * x.moments + kept_runs * x.kept for x in sizes)

    @property
    def measure_shapes(self) -> list[dict[str, tuple[int, ...]]]:
        return [{name: x.shape for name, x in p.layout.moments.items()} for p in self.programs]

    def choose_tier(self, runs: int) -> "Job":
        """Set `unoptimized` for `runs` runs per point. A partial chunk costs a full one."""
        point_counts = np.bincount(self.kinds).tolist()
        work = sum(
            max(point_count * runs, program.choose_sizes().width) * program.analysis.work
            for point_count, program in zip(point_counts, self.programs, strict=True)
        )
        is_bounded = not any(program.analysis.is_open_ended for program in self.programs)
        unoptimized = is_bounded and skips_optimization(work / _ENTRIES_PER_WORK)
        return self._replace(unoptimized=unoptimized)

    def get_workloads(self) -> list[Workload]:
        """For each kind."""
        return list(map(self._get_workload, group_by_kind(self.kinds)))

    def _get_workload(self, points: Int[np.ndarray, " n"]) -> Workload:
        single, batched = (get_data(self.get_arguments(i)) for i in (int(points[0]), points[:1]))
        is_varying = tuple(x.ndim > y.ndim for x, y in zip(batched, single, strict=True))
        varying_size = sum(x.size for x in itertools.compress(single, is_varying))
        return Workload(len(points), len(self.runs), is_varying, varying_size)
