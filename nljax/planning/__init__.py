"""Experimental design: the paper's guarantees, and the coverages that minimize the error."""
