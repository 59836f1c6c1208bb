"""`check_numerics`: a replay of one step that finds the line where a NaN is born.

`program.py` traces the step, and `interpreter.py` walks through its operations. `execution.py` runs
each one, and `ledger.py` records it, with the fault that `blame.py` finds behind each bad element.
`verdict.py` then picks the earliest fault that reached the results, and `report.py` describes it.

A fault is one event that makes elements NaN or infinite: an operation, an argument or a constant.
"""
