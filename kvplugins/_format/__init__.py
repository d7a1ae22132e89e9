"""What is stored, and under which names. Released files open in every later release, so this changes by version.

`session.py` and `calibration.py` are the two kinds of file. `files.py` and `paths.py` write and read both. `model.py`
is a session file's description of its model. `layer.py` and `fixed.py` name the tensors of one layer's keys and values.
"""
