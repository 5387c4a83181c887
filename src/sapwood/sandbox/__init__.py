"""Running commands that a model wrote, kept away from the machine."""
