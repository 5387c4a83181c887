"""Population search. It sees scores and settings, and leaves playing and copying to the loop that asks."""
