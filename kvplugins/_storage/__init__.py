"""The storage engine behind the key/value part: exact first tokens, sealed blocks and an exact tail."""
