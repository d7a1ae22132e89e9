"""What the commands do, apart from the terminal.

`diff` is `diff.py` and `observe.py`. `compare` is `measure.py` and `plot.py`, and `eval` is `likelihood.py`; both feed
their tokens through `forcing.py`. `new` is `scaffold.py`. `text.py` reads the users' text files.
"""
