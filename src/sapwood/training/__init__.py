"""The reinforcement-learning loop, and what assembles it."""
