"""Ray: placing a run, submitting jobs, and deployments.

- A run with `cluster:` starts at `supervising`. It works out its `demands`, makes `reservations`, and starts
  its processes through `placement`.
- Jobs, data sets and deployments start at `client`, which needs only Ray's `dashboard`. It changes the head's
  `home` by `errands`, with files in `parcels`, and reads that home through the `catalog`.
"""
