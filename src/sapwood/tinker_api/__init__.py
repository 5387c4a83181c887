"""The Tinker API, as a face on the built-in sampler and learner."""
