"""Networks whose weights and inputs lead with a member axis, so that a population is one batched pass."""
