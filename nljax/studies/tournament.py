"""`nl.tournament`: compare learners on the same dynamic games."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Int

from nljax import checks
from nljax._backend.analysis import analyze_value
from nljax._backend.device import count_cores, is_cpu, require_memory
from nljax.checks import Numbers
from nljax.dynamic import Fixed, Learner, solve
from nljax.dynamic.learners.base import require_learner
from nljax.dynamic.play import MAX_EPISODES, compute_report_episodes, play
from nljax.montecarlo import variables
from nljax.montecarlo.factors import get_label
from nljax.montecarlo.job import Identity, Job
from nljax.montecarlo.levels import Index, Levels, combine_kinds, find_first_indices
from nljax.montecarlo.runner import Options, start_job
from nljax.montecarlo.summary import Record
from nljax.montecarlo.trial import BlockSizes, Program, Trial, derive_run_key, get_data
from nljax.studies.games import MAX_GAMES, Games, batch_games, build_random_games

_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 8, 1024
"""Games that are vectorized together. On a CPU more gain little, and balance the load worse."""

_ARRAYS_PER_GAME = 6
"""Arrays of the size of a game or its history that are in memory at once."""

_LAYERS = (1, 2, 4, 8, 16)

_SCORES = ("regret", "reward", "mistakes")


def tournament(
    learners: Mapping[Any, Learner | Literal["optimal"]],
    *,
    games: int | float | Iterable[Any] = 128,
    episodes: int | float = 10_000,
    layers: Sequence[int] = _LAYERS,
    leader_actions: int = 4,
    follower_actions: int = 4,
    features: int = 4,
    rationality: Numbers | None = None,
    seed: int = 0,
    checkpoint: str | os.PathLike[str] | None = None,
    executor: Any = None,
    workers: int | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """Play each learner, or the `"optimal"` policy, in the same games on every core.

    The result has dimensions `learner`, `game` and `episode` (about 60, log-spaced). `regret`,
    `reward` and `mistakes` are summed up to each episode; `ok` and `stalled` are `History`'s.

    Args:
        games: A number of random games, whose shape the next arguments give, or a list of your
            own as `(game, theta)` pairs, which may differ in shape.
        rationality: Makes the random games' followers `Quantal`. A list adds a dimension.
        checkpoint: As in `simulate`, like `executor`, `workers` and `progress`. More random games
            can be added to it later.
    """
    episodes = checks.check_count("episodes", episodes, maximum=MAX_EPISODES)
    seed = checks.check_seed("seed", seed)
    if not isinstance(learners, Mapping) or not learners:
        raise ValueError("learners must map names to learners, like {'ours': Optimistic()}.")
    if names := [name for name in learners if isinstance(name, tuple)]:
        raise ValueError(f"learners must be named by strings or numbers, not {names[0]!r}.")
    players = list(learners.values())
    for learner in players:
        if not (isinstance(learner, str) and learner == "optimal"):
            require_learner(learner)
    batch_size = _CPU_BATCH_SIZE if is_cpu() else _GPU_BATCH_SIZE
    if np.iterable(games):
        if rationality is not None:
            raise ValueError("rationality is for random games; pair each of yours with a Quantal.")
        if (tuple(layers), leader_actions, follower_actions, features) != (_LAYERS, 4, 4, 4):
            raise ValueError("Your own games have their own shapes; leave out the random games'.")
        game_set = batch_games(list(games), batch_size)
    else:
        sizes = leader_actions, follower_actions, features
        game_set = build_random_games(games, rationality, layers, *sizes)
    concurrent = min(game_set.positions.size, batch_size * (count_cores() if is_cpu() else 1))
    numbers = concurrent * _ARRAYS_PER_GAME * (episodes + game_set.max_size)
    require_memory(f"{concurrent:,} games at once", numbers, "use fewer episodes or smaller games")

    def build_identity() -> Identity:
        digest = analyze_value([get_data(learner) for learner in players]).digest
        settings = {"learners": [[*map(str, learners)], digest], "games": game_set.describe_games()}
        return Identity(settings | {"episodes": episodes, "seed": seed})

    job = _build_job(players, game_set, episodes, seed)
    options = Options(checkpoint, executor, workers, progress)
    with start_job(job, options, build_identity) as results:
        kept = variables.merge_points((b.points, b.statistics.kept) for b in results.batches)

    def gather_by_game(name: str) -> np.ndarray:
        return kept[name].reshape(len(players), -1, *kept[name].shape[2:])[:, game_set.positions]

    levels = {"rationality": np.asarray(rationality, float)} if game_set.positions.ndim > 1 else {}
    axes = "learner", *levels, "game"
    data_vars: dict = {name: ((*axes, "episode"), gather_by_game(name)) for name in _SCORES}
    data_vars |= {name: (axes, gather_by_game(name) == 1) for name in ("ok", "stalled")}
    labels = list(map(get_label, learners))
    coords = {"learner": labels, **levels, "episode": compute_report_episodes(episodes)}
    return variables.build_dataset(data_vars, coords, results, **game_set.attributes, seed=seed)


def _build_job(learners: list[Any], games: Games, episodes: int, seed: int) -> Job:
    """A point is one learner in one batch of games, and a run is one game."""
    learner_levels, batch_levels = Levels.from_trees(learners), Levels.from_trees(games.batches)
    kinds = combine_kinds(learner_levels.kinds, batch_levels.kinds)

    def get_arguments(point: Index) -> tuple[Any, ...]:
        learner, batch = divmod(point, len(batch_levels))
        return np.asarray(seed), learner_levels[learner], batch_levels[batch]

    def trace_program(point: int) -> Program:
        _, learner, _ = arguments = get_arguments(point)
        sizes = functools.partial(_choose_sizes, getattr(learner, "lookahead", Fixed.lookahead))
        return Trial.from_function(_GameTrial(episodes), arguments, sizes).trace_program()

    programs = list(map(trace_program, find_first_indices(kinds)))
    return Job(programs, kinds, get_arguments, range(games.batch_size), keep=MAX_GAMES)


def _choose_sizes(lookahead: int) -> BlockSizes:
    """On a CPU, `play` runs games sequentially if the learner has a `lookahead` above 1."""
    if not is_cpu():
        return BlockSizes(_GPU_BATCH_SIZE, 1)
    return BlockSizes(1 if lookahead > 1 else _CPU_BATCH_SIZE, 1)


class _GameTrial(NamedTuple):
    episodes: int

    def __call__(self, arguments: tuple[Any, ...], run: Int[Array, ""]) -> Record:
        seed, learner, batch = arguments
        game_key, play_key = jax.random.split(derive_run_key(seed, batch.get_game_index(run)))
        game, theta = batch.get_game(game_key, run)
        player = Fixed(solve(game, theta).policy) if isinstance(learner, str) else learner
        history = play(play_key, game, theta, player, self.episodes)
        unknown = jnp.full(self.episodes, jnp.nan)
        mistakes = unknown if history.mistakes is None else history.mistakes
        sums = jnp.stack([history.regret, history.reward, mistakes]).cumsum(1)
        indices = compute_report_episodes(self.episodes) - 1
        scores = dict(zip(_SCORES, sums[:, indices], strict=True))
        return Record(kept=scores | {"ok": history.ok, "stalled": history.stalled})
