"""The code that wrote a checkpoint, and whether the current code gives the same results."""

from typing import Any, NamedTuple

import numpy as np

from nljax._backend.analysis import analyze_value
from nljax._backend.device import get_device
from nljax.montecarlo.block import BlockRunner
from nljax.montecarlo.job import Identity, Job
from nljax.montecarlo.lanes import BlockPlan
from nljax.montecarlo.levels import find_first_indices
from nljax.montecarlo.trial import get_data
from nljax.montecarlo.workers import get_versions

_SAMPLED_RUNS = 8
"""Few, since every call with a checkpoint computes them."""


class Provenance(NamedTuple):
    """The field names are stored. The defaults describe format 1, which has no provenance."""

    version: str = "0.1.0"
    revisions: dict[str, int] | None = None
    """Of nljax's functions. An unlisted function was at revision 1."""
    program: str | None = None
    """The digest of the trials, if they hold a user's code."""
    tracer: str | None = None
    """The JAX version and device kind, on which that digest also depends."""
    plain: bool = False
    """Whether the code was unoptimized, which rounds differently."""

    @classmethod
    def from_job(cls, job: Job, identity: Identity) -> "Provenance":
        version = get_versions()["nljax"]
        if identity.revisions is not None:
            return cls(version, dict(identity.revisions), plain=job.unoptimized)
        parts = [_identify_program(job, point) for point in find_first_indices(job.kinds)]
        # With several programs, it also matters which points use each.
        program = analyze_value(parts if len(parts) == 1 else [parts, job.kinds]).digest
        tracer = f"JAX {get_versions()['jax']} on {get_device().device_kind}"
        return cls(version, None, program, tracer, job.unoptimized)

    def is_other_program(self, stored: "Provenance") -> bool:
        """Whether the user's code has certainly changed."""
        has_same_versions = (self.version, self.tracer) == (stored.version, stored.tracer)
        return has_same_versions and self.program != stored.program

    def describe_changes(self, stored: "Provenance") -> str:
        """Why the results may differ from those of `stored`; empty if they do not."""
        if self.program != stored.program:
            versions = f"nljax {stored.version}" + f" and {stored.tracer}" * bool(stored.tracer)
            return f"{versions}, where your function may have given other answers"
        old, new = stored.revisions or {}, self.revisions or {}
        changed = " and ".join(name for name in new if old.get(name, 1) != new[name])
        return changed and f"nljax {stored.version}, whose {changed} gave other answers"


def _identify_program(job: Job, point: int) -> list[Any]:
    """The program's digest, and its first results if it has a callback, which no digest covers."""
    program = job.programs[job.kinds[point]]
    if not program.analysis.is_opaque:
        return [program.analysis.digest]
    plan, data = BlockPlan(program.choose_sizes()), get_data(job.get_arguments(point))
    summary = BlockRunner(program).summarize_point(plan, data, range(_SAMPLED_RUNS), job.keep, True)
    results = np.concatenate([summary.totals, summary.moments.total, summary.kept])
    return [program.analysis.digest, [f"{x:.6g}" for x in results]]
