"""Sessions: a cache that knows its tokens, and its file format."""
