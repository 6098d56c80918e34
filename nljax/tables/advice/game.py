"""The game that a fit and its payoffs define, with draws to plan against and to evaluate on."""

import dataclasses
from typing import Any

import jax
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from nljax._backend.compilation import cached_jit
from nljax._backend.device import floor_power_of_two
from nljax.choice.model import NestedLogit, is_nested_logit
from nljax.choice.tree import Tree
from nljax.choice.tree_logit import TreeLogit
from nljax.defence.defend import defend
from nljax.defence.payoffs import Payoffs
from nljax.defence.prevention import LogitWithPrevention
from nljax.hints import format_option
from nljax.tables.fitting.draws import MIN_DETERRED_FRACTION, SAMPLE_SIZE
from nljax.tables.readers.payoffs import PayoffTable

_MAX_PLANNING_SLOPES, _MIN_PLANNING_DRAWS = 2**15, 32
"""A plan uses up to `_MAX_PLANNING_SLOPES` / N draws, or `_MIN_PLANNING_DRAWS` if that is more."""


@dataclasses.dataclass(frozen=True)
class Game:
    """The attackers and payoffs, restricted to the available targets.

    A plan is evaluated on other draws than it was optimized for, or its value would be too high.
    """

    planning_draws: NestedLogit | TreeLogit
    evaluation_draws: NestedLogit | TreeLogit
    defend_arguments: dict[str, Any]
    """The payoffs and coverage limits."""

    @classmethod
    def from_attackers(
        cls,
        attackers: Any,
        prevention: Float[np.ndarray, " draws"] | None,
        payoffs: PayoffTable,
        current_coverage: Any,
        deterrence: bool,
    ) -> "Game":
        """From a fit's draws, or a maximum-likelihood fit's one attacker.

        `prevention` is None for the latter, and for draws from a file before format 4.
        """
        available, arguments = payoffs.available, payoffs.defend_arguments
        if not attackers.batch:
            attacker = _select_targets(attackers, available)
            return cls(attacker, jax.tree.map(lambda leaf: leaf[None], attacker), arguments)

        indices = np.arange(len(attackers.w))
        eligible = indices[attackers.w.mean(-1) < 0] if deterrence else indices[:SAMPLE_SIZE]
        candidates = attackers[eligible]
        if deterrence:
            candidates = _remove_attraction(candidates, current_coverage)
        max_count = max(_MAX_PLANNING_SLOPES // attackers.w.shape[1], _MIN_PLANNING_DRAWS)
        count = floor_power_of_two(min(max_count, len(eligible) // 3))  # Each size compiles.
        if prevention is None:  # The intervals that such a file gave when it was written.
            planning, evaluation = candidates[:count], candidates[count:]
            return cls(
                _select_targets(planning, available),
                _select_targets(evaluation, available),
                arguments,
            )

        # The first eligible draws are planned against, or the last if those would leave too few.
        unconditional = indices[:SAMPLE_SIZE]
        selection = (
            slice(count) if eligible[count - 1] < len(unconditional) // 2 else slice(-count, None)
        )
        planned, planning = eligible[selection], _select_targets(candidates[selection], available)
        evaluated = unconditional[(unconditional < planned[0]) | (unconditional > planned[-1])]
        evaluation = _select_targets(attackers[evaluated], available)
        if not prevention.any():
            return cls(planning, evaluation, arguments)
        if (arguments["penalty"] > 0).any():
            raise ValueError(
                "A penalty is above 0, which makes an unopposed attack better than none. Give "
                "payoffs relative to no attack, or fit again with "
                f"{format_option('prevention')} set to 0."
            )
        baseline = current_coverage[available]
        planning = LogitWithPrevention.from_model(planning, prevention[planned], baseline)
        evaluation = LogitWithPrevention.from_model(evaluation, prevention[evaluated], baseline)
        return cls(planning, evaluation, arguments)

    def optimize_coverage(
        self, budget: Any, tolerance: float | None = None
    ) -> Float[np.ndarray, "*budgets N"]:
        """Against one attacker the certificate is worth its cost, as it may find a better plan."""
        attackers, arguments = self.planning_draws, self.defend_arguments
        certify = is_nested_logit(attackers) and not attackers.batch and "groups" not in arguments
        options = {"average": bool(attackers.batch), "certify": certify, "tolerance": tolerance}
        return np.asarray(defend(attackers, budget=budget, **arguments, **options).coverage)

    def compute_rates(self, coverages: Float[np.ndarray, "n N"]) -> Float[np.ndarray, "draws n N"]:
        """Each target's attacks, as a fraction of all attacks under the current coverage."""
        attackers = self.evaluation_draws
        shares = np.exp(attackers.log_probs(coverages))
        if isinstance(attackers, LogitWithPrevention):
            return shares * np.asarray(attackers.compute_volume(coverages))[..., None]
        return shares

    def compute_values(self, coverages: Float[np.ndarray, "n N"]) -> Float[np.ndarray, "draws n"]:
        reward, penalty = self.defend_arguments["reward"], self.defend_arguments["penalty"]
        return (self.compute_rates(coverages) * (penalty + (reward - penalty) * coverages)).sum(-1)

    def build_limits(self, budget: float) -> Any:
        arguments = {"lower": 0, "upper": 1} | self.defend_arguments
        target_count = self.evaluation_draws.nests.targets
        return Payoffs.from_arguments(budget=budget, targets=target_count, **arguments).limits

    def compute_uniform_coverage(self, budget: float) -> Float[np.ndarray, " N"]:
        """The same coverage for all, as far as the limits allow."""
        return np.asarray(_project_uniform(self.build_limits(budget)))


def build_attacker(w: Any, c: Any, gamma: Any, tree: Tree) -> NestedLogit | TreeLogit:
    """A `NestedLogit` unless `tree` has nests within nests. The parameters are not validated."""
    if tree.parents:
        return TreeLogit.build_unchecked(w, c, gamma, tree)
    return NestedLogit.build_unchecked(w, c, gamma, tree.to_nests())


def _select_targets(attackers: Any, available: Bool[np.ndarray, " N"]) -> Any:
    """Restrict the choice set to the `available` targets, and drop the nests that become empty."""
    nests = attackers.nests
    parents = nests.parents if isinstance(nests, Tree) else {}
    target_nests = [nests.labels[nest] for nest in nests.index]
    tree = Tree.from_parents(target_nests, parents).select_targets(available)
    nest_indices = pd.Index(nests.labels).get_indexer(pd.Index(tree.labels))
    w, c = attackers.w[..., available], attackers.c[..., available]
    return build_attacker(w, c, attackers.gamma[..., nest_indices], tree)


def _remove_attraction(draws: NestedLogit, coverage: Float[np.ndarray, " N"]) -> NestedLogit:
    """Set each positive slope to 0, unless the log gives strong evidence of one at that target.

    Where little is known, a few draws have a positive slope by chance, and a plan would spend a
    whole patrol on attracting those. Each keeps its well-determined utility at `coverage`.
    """
    is_unproven = (draws.w < 0).mean(0) >= MIN_DETERRED_FRACTION
    excess = np.maximum(draws.w, 0) * is_unproven
    c = draws.c + excess * coverage
    return NestedLogit.build_unchecked(draws.w - excess, c, draws.gamma, draws.nests)


@cached_jit()
def _project_uniform(limits: Any) -> jax.Array:
    # Projecting from 2 means that a group's lower limit raises its targets only as far as needed.
    return limits.project_coverage(2 + 0 * limits.low)[0]
