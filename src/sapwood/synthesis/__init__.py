"""Growing tasks from a world alone."""
