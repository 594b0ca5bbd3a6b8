"""Finds the programs that someone else's code computes.

No step's maths is written here. A piece of code becomes an expression, and the formulas of likely steps are
run on symbols until one gives the same.

    algebra         expressions in a normal form, where equal formulas compare equal
    symbols         a step's own formula, run on expressions
    proposals       which steps are worth trying for an expression
    search          tries them, with each way to bind their operands; `patch` starts here, with `recognise`
    near_misses     why an expression that resembles a program is none

A compiler's reader translates a whole graph, and calls `find`.

    graph, sizes    the neutral graph; `transposes` leaves out those that `vmap` puts inside a rope
    expressions     from its nodes to algebra
    links           the pieces of a chain; `norms`, `ropes` and `activations` find the larger ones
    chains          joins them into the longest chains
    assembly        makes an op of one, by `settling` its steps, tracing its `sources`, and their `placement`
    report          says what was found
"""

from xnorm._recognise.chains import find
from xnorm._recognise.search import Match, Value, recognise

__all__ = ["Match", "Value", "find", "recognise"]
