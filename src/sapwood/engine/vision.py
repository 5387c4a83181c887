"""A vision-language model's frozen encoder."""

from collections.abc import Sequence
from typing import Any, Protocol

from transformers import PreTrainedModel

from sapwood.contracts.images import Image
from sapwood.engine.layout import Ints
from sapwood.engine.loading import ModelFiles


class Vision(Protocol):
    def inputs(self, tokens: Sequence[int], images: Sequence[Image]) -> dict[str, Any]: ...

    def positions(self, path: Sequence[int], images: Sequence[Image]) -> Ints | None: ...


def open_vision(model: PreTrainedModel, files: ModelFiles) -> Vision | None:
    return None
