"""What models have done before, as datasets: stored episodes, request logs and OpenTelemetry spans."""
