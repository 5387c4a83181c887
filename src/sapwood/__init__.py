"""Train agents with reinforcement learning."""

