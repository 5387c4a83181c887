"""Images among tokens. Their patches get ids of their own, so every tree tells one image from another."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

FIRST_IMAGE_ID = 1 << 32
"""Far above every vocabulary."""


@dataclass(frozen=True)
class Image:
    ids: range
    """One for each of the model's placeholders, in their place. They follow from the file's digest."""
    file: bytes = field(repr=False, compare=False)


def are_known(tokens: Sequence[int], vocabulary: int, images: Iterable[Image]) -> bool:
    """Whether each is in the vocabulary, or is a patch of one of the images."""
    if not tokens or 0 <= min(tokens) <= max(tokens) < vocabulary:
        return True
    return {it for it in tokens if not 0 <= it < vocabulary} <= {id for image in images for id in image.ids}
