"""The attacker with nests within nests."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from nljax import checks
from nljax._backend.compilation import cached_jit
from nljax.checks import Numbers
from nljax.choice.model import LinearUtilityAttacker, broadcast_parameters, expand_for_coverage
from nljax.choice.nests import Gamma, check_gamma_for_structure
from nljax.choice.tree import Tree, build_parent_map, compute_tree_choice


class TreeLogit(LinearUtilityAttacker):
    """A nested logit whose nests may lie in other nests, to any depth. Utility is u = w·x + c.

    Each nest picks a member by softmax of γ·value, and has the value logsumexp(γ·value)/γ. It is a
    random utility model if every γ is at least 1, and at least that of the nest around it.

    Args:
        gamma: Maps each nest's name to its γ.
        nests: Maps each nest's name to its members: targets by number, and nests by name. A target
            in no nest stands alone.

    Examples:
        >>> nests = {"transit": [0, 1], "motor": ["transit", 2]}
        >>> model = TreeLogit([-1] * 4, [0] * 4, {"transit": 4, "motor": 2}, nests)
        >>> print(model.probs([0, 0, 0, 0]).round(3))
        [0.178 0.178 0.252 0.392]
    """

    nests: Tree = eqx.field(static=True)

    def __init__(
        self,
        w: Annotated[Numbers, "*batch N"],
        c: Annotated[Numbers, "*batch N"],
        gamma: Gamma,
        nests: Tree | Mapping[str, Any],
    ) -> None:
        w, c = checks.check_finite("w", w), checks.check_finite("c", c)
        self.nests = nests if isinstance(nests, Tree) else _build_tree(nests, (1, *w.shape)[-1])
        gamma = check_gamma_for_structure(gamma, self.nests, ordered=nests is self.nests)
        self.w, self.c, self.gamma = broadcast_parameters(w, c, gamma, self.nests.targets)

    def log_probs(self, coverage: Annotated[Numbers, "... N"]) -> Float[Array, "... N"]:
        return _compute_log_probs(self, checks.check_coverage(coverage, self.nests.targets))


def _build_tree(nests: Any, target_count: int) -> Tree:
    has_names = isinstance(nests, Mapping) and all(isinstance(name, str) for name in nests)
    if not has_names or not all(np.iterable(x) and not isinstance(x, str) for x in nests.values()):
        raise ValueError(
            "nests must map each nest's name to a list of its members, like "
            "{'transit': [0, 1], 'motor': ['transit', 2]}."
        )

    def check_member(member: Any) -> Any:
        if isinstance(member, str):
            checks.check_choice("nest", member, nests)
            return member
        return checks.check_count("A target's number", member, 0, target_count - 1)

    pairs = ((name, check_member(x)) for name, members in nests.items() for x in members)
    parents = build_parent_map(pairs, repr)
    innermost = [parents.pop(target, target) for target in range(target_count)]
    return Tree.from_parents(innermost, parents)


@cached_jit()
def _compute_log_probs(model: TreeLogit, coverage: Float[Array, "... N"]) -> Float[Array, "... N"]:
    w, c, gamma = (expand_for_coverage(x, coverage) for x in (model.w, model.c, model.gamma))
    return compute_tree_choice(w * coverage + c, 1 / gamma, model.nests).log_probs
