"""What is stored, and under which names. Released files open in every later release, so this changes by version."""
