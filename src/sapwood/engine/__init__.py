"""The built-in sampler and learner, on one shared model."""
