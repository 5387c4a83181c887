"""One Tinker client's session: its models, its samplers, and the operations on them."""

import asyncio
import math
import os
import secrets
import time
from dataclasses import dataclass, field
from typing import Any

import psutil
from tinker import types
from tinker.proto import tinker_public_pb2 as proto

from sapwood.core.errors import HttpError, InvalidRequestError
from sapwood.engine.compute_thread import on_compute_thread
from sapwood.engine.inference.sampler import BuiltinSampler
from sapwood.engine.model.adapter_files import CONFIG_FILE, WEIGHTS_FILE
from sapwood.engine.model.backbone import Backbone
from sapwood.gateway.apis.parameters import Json
from sapwood.runs.files import link_or_copy
from sapwood.serving.tinker import sampling
from sapwood.serving.tinker.forward_backward import parse_datums, run_forward_backward
from sapwood.serving.tinker.futures import FutureTable
from sapwood.serving.tinker.lora_model import LoraModel, lora_settings
from sapwood.serving.tinker.snapshots import AdapterSnapshot, SnapshotCache
from sapwood.serving.tinker.store import (
    CheckpointKind,
    CheckpointRecord,
    CheckpointStore,
    TrainingRun,
    check_name,
    expiry,
)

MAX_MODELS, _UNSAVED_TTL_SECONDS = 64, 24 * 3600
_BYTES_PER_PARAMETER = 16
"""In float32: the weight, its gradient and Adam's two moments."""


@dataclass(frozen=True)
class SharedResources:
    """The base model, sampler and storage that all sessions share."""

    backbone: Backbone
    sampler: BuiltinSampler
    micro_batch_tokens: int
    store: CheckpointStore
    snapshots: SnapshotCache
    adapter_bytes: dict[str, int] = field(default_factory=dict)
    """What each model of the open sessions takes once it is trained."""

    @property
    def base_model(self) -> str:
        """The name of the base model."""
        return self.backbone.files.settings.name

    def reserve_memory(self, run: TrainingRun) -> None:
        """Reserve a new model's memory. A full GPU raises an error, but a full host would kill the server."""
        layers = self.backbone.lora_layers
        assert layers
        shapes = (layers.shapes[name] for name in lora_settings(run, self.backbone).targets or ())
        parameters = run.rank * sum(math.prod(shape[:-2]) * sum(shape[-2:]) for shape in shapes)
        size = parameters * _BYTES_PER_PARAMETER
        bytes_left = psutil.virtual_memory().total // 2 - sum(self.adapter_bytes.values())
        if self.backbone.model.device.type == "cpu" and size > bytes_left:
            problem = f"This model needs {size / 2**30:.1f} GB, and adapters may take half of the memory"
            raise InvalidRequestError(f"{problem}. Choose a lower rank, or close another session.")
        self.adapter_bytes[run.id] = size

    def check_base(self, name: str | None) -> None:
        """Raise an error if a client names another base model than the server's."""
        if name is not None and self.base_model not in (name, os.path.normpath(name)):
            raise InvalidRequestError(
                f"There is no model {name!r:.200} here. This server has {self.base_model!r}."
            )


@dataclass(frozen=True)
class SamplingSession:
    """The weights that one sampling client samples from."""

    weights: str | None
    """The name of its snapshot, or None for the base model."""
    path: str | None = None


class TinkerSession:
    """One client's models, samplers and futures."""

    def __init__(self, shared: SharedResources) -> None:
        self.id, self.last_seen = secrets.token_hex(12), time.monotonic()
        self.futures, self.top_k_cache = FutureTable(), sampling.TopKCache()
        self.models: dict[str, LoraModel] = {}
        self.samplers: dict[str, SamplingSession] = {}
        self._shared, self._store = shared, shared.store

    def model(self, id: str) -> LoraModel:
        """Look up a model, or raise a 404 error."""
        if id not in self.models:
            raise HttpError(404, f"There is no model {id!r:.200}, or making it failed.")
        return self.models[id]

    def sampler(self, id: str) -> SamplingSession:
        """Look up a sampler, or raise a 404 error."""
        if id not in self.samplers:
            raise HttpError(404, f"There is no sampler {id!r:.200}.")
        return self.samplers[id]

    async def create_model(self, id: str, request: types.CreateModelRequest) -> Json:
        """Create a model with a new LoRA adapter."""
        self._shared.check_base(request.base_model)
        if not (lora := request.lora_config):
            raise InvalidRequestError("Only LoRA models can be trained here. Give a lora_config.")
        shape = lora.model_dump(exclude={"seed"})
        run = TrainingRun(
            id=id, base_model=self._shared.base_model, user_metadata=request.user_metadata, **shape
        )
        self._register(await self._new_model(run, request.optimizer_config, lora.seed))
        return {"model_id": id}

    async def load_weights(self, id: str, request: types.LoadWeightsRequest) -> Json:
        """Create a model from a checkpoint, with its optimizer's state if that is asked for."""
        record, earlier = self._checkpoint(request.path, request.base_model)
        if request.optimizer and record.kind != "weights":
            raise InvalidRequestError(f"{record.path} has no optimizer's state. Save one with save_state.")
        shape = earlier.model_dump(exclude={"id", "time", "user_metadata"})
        run = TrainingRun(id=id, user_metadata=request.user_metadata, **shape)
        model = await self._new_model(run, request.optimizer_config, 0)
        folder = self._store.verified_folder(record)
        if request.optimizer:
            await model.learner.load(folder)
        else:
            await on_compute_thread(model.learner.load_weights, folder)
        self._register(model)
        return {"model_id": id, "path": record.path}

    async def forward_backward(self, request: proto.ForwardBackwardRequest) -> bytes:
        """Compute a loss, and accumulate its gradient unless the request is forward-only."""
        model, backbone = self.model(request.model_id), self._shared.backbone
        datums = await asyncio.to_thread(parse_datums, request, backbone, self.top_k_cache.find)
        self._shared.sampler.offer_kv_cache()  # it is mostly of weights that are about to be replaced
        return await run_forward_backward(model.learner, datums, request.loss_fn, not request.forward_only)

    async def optim_step(self, request: types.OptimStepRequest) -> Json:
        """Take an optimizer step with the accumulated gradient."""
        return await self.model(request.model_id).optim_step(request.optim_params)

    async def save_weights(self, request: types.SaveWeightsRequest) -> Json:
        """Save a model's adapter and optimizer state."""
        record = _checkpoint_record(request, "weights", request.user_metadata)
        if record.path in self._store.checkpoints and not request.overwrite:
            raise InvalidRequestError(f"{record.path} exists. Choose another name, or pass overwrite=True.")
        return {"path": (await self.model(request.model_id).save(self._store, record)).path}

    async def save_weights_external(self, request: types.SaveWeightsExternalRequest) -> Json:
        """Save a model's adapter for download, encrypted if the request has recipients."""
        model, recipients = self.model(request.model_id), request.age_encryption_recipients or ()
        record = _checkpoint_record(request, "external_weights", None)
        record = await model.save(self._store, record, recipients)
        return {"path": record.path, "size_bytes": sum(record.files.values())}

    async def save_weights_for_sampler(self, request: types.SaveWeightsForSamplerRequest) -> Json:
        """Save a model's adapter for sampling: as a named checkpoint, or as a new sampler's snapshot."""
        model = self.model(request.model_id)
        if request.sampling_session_seq_id is None:
            record = _checkpoint_record(request, "sampler_weights", request.user_metadata)
            return {"path": (await model.save(self._store, record)).path}
        id = f"{self.id}:sample:{request.sampling_session_seq_id}"
        name = model.run.id if request.kind == "inflight" else id
        await model.write_weights(folder := self._store.new_scratch_folder())
        await self._shared.snapshots.put(name, AdapterSnapshot(self.id, folder, model.lora))
        self.samplers[id] = SamplingSession(name)
        return {"sampling_session_id": id}

    async def create_sampling_session(self, request: types.CreateSamplingSessionRequest) -> Json:
        """Open a sampler on the base model or on a checkpoint."""
        id, name = f"{self.id}:sample:{request.sampling_session_seq_id}", None
        snapshots = self._shared.snapshots
        self._shared.check_base(request.base_model)
        if id not in self.samplers and request.model_path is not None:
            record, run = self._checkpoint(request.model_path, None)
            if (name := f"{self.id}:{record.folder}") not in snapshots:
                source, folder = self._store.verified_folder(record), self._store.new_scratch_folder()
                for file in (CONFIG_FILE, WEIGHTS_FILE):  # so that the sampler outlives the checkpoint
                    link_or_copy(source / file, folder / file)
                lora = lora_settings(run, self._shared.backbone)
                await snapshots.put(name, AdapterSnapshot(self.id, folder, lora))
        self.samplers.setdefault(id, SamplingSession(name, request.model_path))
        return {"sampling_session_id": id}

    async def asample(self, ids: list[str], request: types.SampleRequest) -> bytes:
        """Sample one sequence for each of `ids`, and return the response in protobuf."""
        backbone, sampler = self._shared.backbone, self._shared.sampler
        weights = self.sampler(request.sampling_session_id or "").weights
        sample_request = sampling.to_sample_request(request, weights, backbone, sampler.context)
        async with self._shared.snapshots.loaded(weights):
            sampler.check(sample_request)
            response = await sampling.score_prompt(request, sample_request, backbone)
            sequences = await sampling.sample_sequences(sampler, sample_request, len(ids))
        for id, tokens in zip(ids, sequences, strict=True):
            response.sequences.append(sampling.encode_sequence(tokens, request.topk_sample_logprobs))
            if request.record_stability_info:
                self.top_k_cache.add(id, tokens)
        return bytes(response.SerializeToString())

    async def end(self, timeout: float | None, save_unsaved: bool) -> list[str]:
        """Free the session's memory. `save_unsaved` keeps unsaved steps for a day, at the paths returned."""
        await self.futures.close(timeout)
        await self._shared.snapshots.drop_all(self.id)
        for id in [id for id in self._shared.adapter_bytes if id.startswith(f"{self.id}:")]:
            del self._shared.adapter_bytes[id]
        paths = []
        for id, model in self.models.items():
            if save_unsaved and model.has_unsaved_steps:
                name = f"unsaved-{secrets.token_hex(4)}"
                record = CheckpointRecord(
                    run=id, kind="weights", name=name, expires=expiry(_UNSAVED_TTL_SECONDS)
                )
                paths.append((await model.save(self._store, record)).path)
        self.models.clear()
        self._shared.sampler.offer_kv_cache()
        return paths

    async def _new_model(self, run: TrainingRun, optimizer: Any, seed: int | None) -> LoraModel:
        if optimizer and optimizer.type != "adamw":
            raise InvalidRequestError(f"The only optimizer here is AdamW, not {optimizer.type!r:.80}.")
        if len(self.models) >= MAX_MODELS:
            raise InvalidRequestError(f"A session may have {MAX_MODELS} models. Close it, and open another.")
        self._shared.reserve_memory(run)
        seed = secrets.randbits(63) if seed is None else seed
        return await on_compute_thread(
            LoraModel, run, seed, self._shared.backbone, self._shared.micro_batch_tokens
        )

    def _register(self, model: LoraModel) -> None:
        self._store.add_run(model.run)
        self.models[model.run.id] = model

    def _checkpoint(self, path: str, base_model: str | None) -> tuple[CheckpointRecord, TrainingRun]:
        record = self._store.find(path)
        run = self._store.run(record.run)
        self._shared.check_base(base_model)
        self._shared.check_base(run.base_model)
        if WEIGHTS_FILE not in record.files:
            raise InvalidRequestError(f"{path} is encrypted, and can only be downloaded.")
        return record, run


def _checkpoint_record(
    request: Any, kind: CheckpointKind, metadata: dict[str, str] | None
) -> CheckpointRecord:
    name, expires = check_name(request.path), expiry(request.ttl_seconds)
    return CheckpointRecord(
        run=request.model_id, kind=kind, name=name, expires=expires, user_metadata=metadata
    )
