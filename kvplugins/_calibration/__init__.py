"""Measures a model for the policies that need it, and finds the result again."""
