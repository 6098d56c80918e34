"""Plans from a fit and a table of payoffs."""

from nljax.tables.advice.summary import Advice

__all__ = ["Advice"]
