"""`activation_stats`: the sizes of a model's activations, with no change to the model.

`taps.py` finds where to measure in the traced loss, and `stats.py` measures there.
"""
