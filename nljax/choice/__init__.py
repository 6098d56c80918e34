"""Nests, the choice probabilities and the attacker model."""
