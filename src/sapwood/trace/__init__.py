"""Capturing an episode's exact tokens as a tree."""
