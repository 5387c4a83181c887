"""Ray: placing a run, submitting jobs, and deployments."""
