"""Keys may be reused only by the model that made them. This says what that means, and notices when it ends."""
