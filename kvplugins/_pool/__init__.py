"""Many prefixes under one budget. A call on one of them is a `Turn`, as in a session."""
