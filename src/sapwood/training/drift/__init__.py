"""Drift from the starting model on general prompts: measuring it, and replay against forgetting."""
