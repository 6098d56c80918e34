"""Learners for the leader of a dynamic game."""
