"""The host's half of a `Score`: when tokens are scored, how many stay, and what the score is shown."""
