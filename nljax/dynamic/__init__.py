"""No-regret learning in dynamic Stackelberg games (Lauffer, Ghasemi, Hashemi, Savas, Topcu)."""

from nljax.dynamic.bound import regret_bound
from nljax.dynamic.follower import Quantal
from nljax.dynamic.game import Game
from nljax.dynamic.learners.base import Episode, Fixed, Learner, Random
from nljax.dynamic.learners.bayesian import Bayesian
from nljax.dynamic.learners.noise_aware import NoiseAware
from nljax.dynamic.learners.optimistic import Optimistic
from nljax.dynamic.learners.tabular import QLearning, Sarsa
from nljax.dynamic.play import History, play
from nljax.dynamic.random_games import random_game
from nljax.dynamic.solution import Solution, evaluate, solve

__all__ = [
    "Bayesian",
    "Episode",
    "Fixed",
    "Game",
    "History",
    "Learner",
    "NoiseAware",
    "Optimistic",
    "QLearning",
    "Quantal",
    "Random",
    "Sarsa",
    "Solution",
    "evaluate",
    "play",
    "random_game",
    "regret_bound",
    "solve",
]
