"""Query the follower's reply for an unvisited state.

A reply depends on the strategy alone, not on the state. So a strategy that is planned for an
unvisited state can be played in any visited state. A myopic learner would otherwise never observe
that reply. Nor would any learner, if the follower, who breaks ties by the true continuation value,
avoids a state whose value the learner overestimates.
"""

import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool

from nljax.dynamic import follower
from nljax.dynamic.game import Game
from nljax.dynamic.learners.belief import Belief, Commitment, find_refutations
from nljax.sampling.uniform import sample_reserved_uniform


def probe_unvisited_state(
    game: Game, belief: Belief, planned: Commitment, visited: Bool[Array, " S"]
) -> Commitment:
    """For one episode, a visited state plays the strategy of a random state of uncertain reply."""
    strategy, replies = jnp.concatenate(planned.policy), jnp.concatenate(planned.replies)
    utilities = follower.standardize_features(game.features) @ belief.space.thetas
    states = jnp.arange(len(replies))
    uncertain = find_refutations(strategy, utilities)[states, replies].any(-1) & ~visited
    uncertain &= states >= game.layers[0]  # No policy reaches the first layer's other states.
    source = (uncertain * sample_reserved_uniform(belief.stream, len(states))).argmax()
    eligible = visited & (jnp.concatenate(game.available) | (strategy[source] == 0)).all(1)
    indices = states.at[eligible.argmax()].set(source)
    probe = planned._replace(
        policy=game.by_layer(strategy[indices]),
        replies=game.by_layer(replies[indices]),
        refuting=jnp.ones_like(planned.refuting),  # So that any reply triggers replanning.
        guess_index=planned.guess_index[indices],
    )
    return optax.tree.where(uncertain.any() & eligible.any(), probe, planned)
