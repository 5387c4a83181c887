"""Training on someone else's engine."""
