"""Measures a model for the policies that need it, and finds the result again.

Measuring: `calibrate.py` takes text from `passages.py`, has `runner.py` turn it into samples of each layer, and gives
those to the policy through `measuring.py`. The result is a `Calibration` (`value.py`). Finding: the planner asks
`source.py`, which looks in the places that `folders.py` knows.
"""
