"""Transitions that were played earlier: reading them, recording them and learning from them."""
