"""Many prefixes under one budget. A call on one of them is a `Turn`, as in a session.

`pool.py` takes a call, and `rows.py` splits a batch into rows. Each row makes a *visit* (`visit.py`): it looks up the
best kept prefix, takes its turn on a fork of that, and leaves forks of what it has computed. The kept prefixes are
*entries* on a shelf (`shelf.py`), behind a lock (`holdings.py`). Those that are dropped may go to files (`spill.py`).
Prompts share only within a *realm* (`realm.py`): the same model, plan and salt.
"""
