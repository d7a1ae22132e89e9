"""All that knows the internals of `transformers serve`. Only `kvplugins serve` imports it.

That server runs the model in a process of its own, and answers HTTP in one or more others, its API servers:

    request --> endpoints --> client ==queue==> runner --> model.generate --> pool
                (API server)                    (model's process)

Each of the three is a subclass of one of its classes. `server` puts them in place.

A request's *salt* is a string of the client's choice. Only requests with the same salt reuse each other's prefixes.
"""
