"""`activation_stats`: the sizes of a model's activations, with no change to the model.

`taps.py` finds the places to measure in the traced loss, `rewriting.py` runs the trace with a
measurement at each, and `stats.py` makes the figures of them.
"""
