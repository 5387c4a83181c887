"""The `drift` section: measuring how far a model moves on general prompts, and holding it there."""

from pydantic import Field

from sapwood.config.section import Section


class DriftSettings(Section):
    """The measure of forgetting on general prompts, and replay against it."""

    prompts: str | None = Field(default=None, min_length=1)
    """A file of prompts to measure on, each with an optional `answer`; null is 10 built-in ones."""
    replay: int = Field(default=0, ge=0, le=1024)
    """General prompts in each step, on which the model is trained to answer as it did at the start."""
    replay_weight: float = Field(default=1.0, gt=0)
    """The weight of their loss, which is the KL divergence from the starting model."""
    replay_prompts: str | None = Field(default=None, min_length=1)
    """A file of prompts to replay; null is 96 built-in ones."""
