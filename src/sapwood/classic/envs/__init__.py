"""Every kind of environment as one stream of arrays. Nothing here loads torch."""
