"""The storage engine behind the key/value part: first tokens, immutable segments and an exact tail."""
