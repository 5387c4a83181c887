"""A vision-language model's frozen encoder, and the positions that the model gives to patches."""

import inspect
import logging
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from PIL.Image import fromarray
from torch import Tensor
from transformers import PreTrainedModel

from sapwood.core.errors import RunError
from sapwood.core.images import FIRST_IMAGE_ID, Image, data_url
from sapwood.data.images.decoding import encode_png, open_image
from sapwood.engine.attention.layout import IntArray
from sapwood.engine.memory import available_memory
from sapwood.engine.model.files import ModelFiles
from sapwood.engine.model.image_processor import PROBE_SIZE, ImageProcessor, Size

_MAX_CACHE_BYTES = 4 << 30
log = logging.getLogger(__name__)


class VisionTower:
    """Encodes images, caches their features, and builds the text decoder's inputs and positions."""

    def __init__(self, model: PreTrainedModel, processor: ImageProcessor, device: torch.device) -> None:
        self._model: Any = model
        self._processor, self._device = processor, device
        self._features: OrderedDict[Image, Tensor] = OrderedDict()
        self._cache_bytes_left = min(_MAX_CACHE_BYTES, available_memory(torch.device("cpu")) // 8)
        self._grids: OrderedDict[Image, IntArray] = OrderedDict()
        self._grid_of_size = lru_cache(maxsize=4096)(self._find_grid)

    def inputs(self, tokens: Sequence[int], images: Sequence[Image]) -> dict[str, Any]:
        """Build the text decoder's inputs in place of `input_ids`. Tokens may hold part of an image."""
        ids = np.array(tokens, dtype=np.int64)
        rows = np.flatnonzero(ids >= FIRST_IMAGE_ID)
        patches = ids[rows]
        ids[rows] = self._processor.placeholder_id
        embeddings = self._model.get_input_embeddings()(torch.from_numpy(ids)[None].to(self._device))
        if not len(rows):
            return {"inputs_embeds": embeddings}
        order, parts = [], []
        for image in dict.fromkeys(images):
            if len(image_rows := np.flatnonzero((patches >= image.ids.start) & (patches < image.ids.stop))):
                order.append(image_rows)
                parts.append(self._encoded(image)[:, patches[image_rows] - image.ids.start])
        features = torch.cat(parts, 1)[:, np.argsort(np.concatenate(order))].to(embeddings)
        patch_rows = torch.from_numpy(rows).to(self._device)
        inputs: dict[str, Any] = {"inputs_embeds": embeddings.index_copy(1, patch_rows, features[:1])}
        if len(features) > 1:
            mask = torch.zeros(1, len(ids), dtype=torch.bool, device=self._device)
            mask.index_fill_(1, patch_rows, True)
            inputs |= {"visual_pos_masks": mask, "deepstack_visual_embeds": list(features[1:])}
        return inputs

    def positions(self, path: Sequence[int], images: Sequence[Image]) -> IntArray | None:
        """Compute multimodal RoPE positions [3, tokens] for a path from the root.

        The path may end inside an image. Returns None for a model whose positions are the tokens' depths.
        """
        if not hasattr(self._model.base_model, "get_rope_index"):
            return None
        ids, by_start = np.array(path, dtype=np.int64), {image.ids.start: image for image in images}
        is_patch = ids >= FIRST_IMAGE_ID
        steps, offsets = (~is_patch).astype(np.int64), np.zeros((3, len(ids)), np.int64)
        for start in np.flatnonzero(is_patch & (np.diff(ids, prepend=0) != 1)):
            grid = self._grid(by_start[int(ids[start])])
            end = min(start + grid.shape[1] - 1, len(ids))
            offsets[:, start:end], steps[end - 1] = grid[:, : end - start], grid[0, -1]
        offsets += steps.cumsum() - steps
        return offsets

    def _encoded(self, image: Image) -> Tensor:
        """Return features [layers, patches, H] on the CPU: the embeddings, then what the first layers add."""
        if (key := Image(image.ids, b"")) not in self._features:  # without its file, which is not counted
            # The sampler's inference tensors could not be used in the learner's backward pass.
            with torch.inference_mode(False), torch.no_grad():
                encode = self._model.base_model.get_image_features
                inputs = self._on_device(self._processor([open_image(image.file)]))
                output = encode(**_accepted_arguments(encode, inputs), return_dict=True)
                layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
                features = torch.stack([_flatten_patches(layer) for layer in layers])
                if features.size(1) != len(image.ids):
                    counts = f"{features.size(1)} patches of an image that has {len(image.ids)} tokens"
                    raise RunError(f"The encoder makes {counts}. Check model.images.processor.")
                self._features[key] = features.cpu()
            self._cache_bytes_left -= features.nbytes
            while self._cache_bytes_left < 0 and len(self._features) > 1:
                self._cache_bytes_left += self._features.popitem(last=False)[1].nbytes
        self._features.move_to_end(key)
        return self._features[key]

    def _grid(self, image: Image) -> IntArray:
        key = Image(image.ids, b"")
        if key not in self._grids:
            self._grids[key] = self._grid_of_size(open_image(image.file).size)
            if len(self._grids) > 4096:
                self._grids.popitem(last=False)
        return self._grids[key]

    def _find_grid(self, size: Size) -> IntArray:
        """Return the positions [3, patches + 1] of the patches and the next token, from the first."""
        picture = fromarray(np.zeros((size[1], size[0], 3), np.uint8))
        inputs = self._processor([picture], f"{self._processor.token}\n")
        get_rope_index = self._model.base_model.get_rope_index
        position_ids = get_rope_index(**_accepted_arguments(get_rope_index, inputs))[0]
        positions = position_ids[-3:, 0].numpy()
        rows = np.flatnonzero(inputs["input_ids"][0].numpy() == self._processor.placeholder_id)
        grid: IntArray = positions[:, rows[0] : rows[-1] + 2] - positions[0, rows[0]]
        return grid

    def _on_device(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: value.to(self._device, self._model.dtype if value.is_floating_point() else None)
            for name, value in inputs.items()
            if isinstance(value, Tensor)
        }

    def probe(self) -> float:
        """Return the relative error of the decoder's states for a trial image, against the model's own."""
        noise = np.random.default_rng(0).integers(0, 256, (PROBE_SIZE[1], PROBE_SIZE[0], 3), np.uint8)
        processor, picture = self._processor, fromarray(noise)
        processed = self._on_device(processor([picture], f"a\n{processor.token}\nb c d"))
        expected = self._model.base_model(**processed, use_cache=False).last_hidden_state.float()
        image = processor.image_encoder.image(data_url(encode_png(picture)))
        patches = iter(image.ids)
        tokens = processed["input_ids"][0].tolist()
        ids = [next(patches) if token == processor.placeholder_id else token for token in tokens]
        inputs = self.inputs(ids, [image])
        if (positions := self.positions(ids, [image])) is not None:
            inputs["position_ids"] = torch.from_numpy(positions)[:, None].to(self._device)
        actual = self._model.get_decoder()(**inputs, use_cache=False).last_hidden_state.float()
        return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def load_vision_tower(model: PreTrainedModel, files: ModelFiles) -> VisionTower | None:
    """Return the vision tower, or None for a model that is to read only text.

    Its chat template then refuses images, and says why.
    """
    if files.processor is None or files.template.image_encoder is None:
        return None
    vision = VisionTower(model, files.processor, files.device)
    try:
        if vision.probe() < (1e-3 if files.dtype == torch.float32 else 3e-2):
            return vision
        cause = "it does more with an image than put patches among the tokens, such as attend both ways in it"
    except Exception as error:  # models differ in every way in what their encoders take and give
        cause = f"a trial image failed with {type(error).__name__}: {str(error).strip():.200}"
    reason = f"{files.settings.name} can be used only with text: {cause.rstrip('.')}."
    log.warning("%s", reason)
    files.template.refuse_images(reason)
    return None


def _accepted_arguments(function: Callable[..., Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: inputs[name] for name in inspect.signature(function).parameters if name in inputs}


def _flatten_patches(features: Tensor | Sequence[Tensor]) -> Tensor:
    """Join an encoder's features [..., H], which may come in several parts, as [patches, H]."""
    parts = [features] if isinstance(features, Tensor) else features
    return torch.cat([part.flatten(0, -2) for part in parts])
