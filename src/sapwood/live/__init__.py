"""Learning from the traffic that a server answers, and the rewards that are posted for it."""
