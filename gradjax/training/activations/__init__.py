"""`activation_stats`: the sizes of a model's activations, with no change to the model.

`taps.py` finds where to measure in the traced loss, `rewriting.py` runs the trace with a
measurement at each such place, and `stats.py` makes metrics of them.
"""
