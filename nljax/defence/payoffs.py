"""The defender's payoffs and coverage limits."""

from typing import Annotated, Any, NamedTuple

from nljax import checks
from nljax.checks import Checked
from nljax.numerics.budget import Limits
from nljax.numerics.groups import GroupLimits


class Payoffs(NamedTuple):
    """An attack pays `reward` if its target is covered, and `penalty` otherwise."""

    reward: Annotated[Checked, " N"]
    penalty: Annotated[Checked, " N"]
    limits: Any
    """`Limits` or `GroupLimits`."""

    @classmethod
    def from_arguments(
        cls,
        reward: Any,
        penalty: Any,
        budget: Any,
        lower: Any,
        upper: Any,
        targets: int,
        groups: Any = None,
        group_lower: Any = None,
        group_upper: Any = None,
    ) -> "Payoffs":
        reward, penalty = (
            checks.broadcast_vector(name, checks.check_finite(name, value), targets, "target")
            for name, value in (("reward", reward), ("penalty", penalty))
        )
        if checks.is_concrete(penalty):
            checks.require_entries("reward", reward, lambda r: r >= penalty, "at least the penalty")
        limits = Limits.from_arguments(budget, lower, upper, targets)
        if groups is not None:
            limits = GroupLimits.from_arguments(limits, groups, group_lower, group_upper)
        elif group_lower is not None or group_upper is not None:
            raise ValueError("group_lower and group_upper need groups; give each target's group.")
        return cls(reward, penalty, limits)

    def with_limits(self, **changes: Any) -> "Payoffs":
        return self._replace(limits=self.limits._replace(**changes))

    @property
    def span(self) -> Any:
        """The unit of all tolerances: the range of the payoffs, or 1 if they are all equal."""
        span = self.reward.max() - self.penalty.min()
        return span + (span == 0)
