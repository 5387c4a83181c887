"""The Tinker API's route table, and the handlers of the routes about sessions, training and sampling."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from google.protobuf.message import DecodeError
from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from tinker import types
from tinker.proto import tinker_public_pb2 as proto

from sapwood.core.errors import HttpError, InvalidRequestError
from sapwood.core.request_limits import INLINE_CHARACTERS
from sapwood.engine.builder import Engine
from sapwood.gateway.apis.parameters import Json
from sapwood.gateway.asgi import read_body, read_json_body
from sapwood.serving.tinker.checkpoint_routes import CheckpointRoutes
from sapwood.serving.tinker.forward_backward import MAX_DATUMS
from sapwood.serving.tinker.futures import FutureResult, failed_result
from sapwood.serving.tinker.protobuf import check_field_count
from sapwood.serving.tinker.sampling import MAX_SAMPLES
from sapwood.serving.tinker.session import SharedResources, TinkerSession
from sapwood.serving.tinker.snapshots import SnapshotCache
from sapwood.serving.tinker.store import CheckpointStore

M = TypeVar("M", bound=BaseModel)
Action = Callable[..., Awaitable[FutureResult]]
SESSION_TIMEOUT_SECONDS, SWEEP_INTERVAL_SECONDS = 300.0, 10.0
MAX_SESSIONS = 4096
_LONG_POLL_SECONDS, _RESULT_TTL_SECONDS = 30.0, 120.0
log = logging.getLogger(__name__)
Handler = Callable[[Request], Awaitable[Json | Response]]
_CHECKPOINT = "training_runs/{run}/checkpoints/{kind}/{name}"
# A batch fails as a whole only if it comes in one request. In parallel, its first would be sent last.
_CLIENT_CONFIG = {
    "fwdbwd_max_chunk_len": MAX_DATUMS,
    "fwdbwd_max_chunk_bytes_count": 24_000_000,
    "parallel_fwdbwd_chunks": False,
}


class SessionRoutes:
    """The open sessions, and the handlers of their routes."""

    def __init__(self, shared: SharedResources) -> None:
        self._shared = shared
        self._sessions: dict[str, TinkerSession] = {}
        self._sweeper = asyncio.create_task(self._sweep())

    async def close(self) -> None:
        """End every session, saving its unsaved steps, and release the state folder."""
        self._sweeper.cancel()
        await asyncio.wait([self._sweeper])
        for session in [*self._sessions.values()]:
            await self._end(session, "The server is stopping")
        self._shared.store.close()

    async def capabilities(self, request: Request) -> Json:
        """Describe the one model that the server has."""
        model = {"model_name": self._shared.base_model, "max_context_length": self._shared.sampler.context}
        return {"supported_models": [{**model, "trainable": True, "sampleable": True}]}

    async def create_session(self, request: Request) -> Json:
        """Open a session."""
        if len(self._sessions) >= MAX_SESSIONS:
            raise HttpError(429, f"The server has its limit of {MAX_SESSIONS:,} sessions. Close one.")
        session = TinkerSession(self._shared)
        self._sessions[session.id] = session
        return {"session_id": session.id}

    async def heartbeat(self, request: Request) -> Json:
        """Keep a session alive."""
        self._session((await _parse_body(request, types.SessionHeartbeatRequest)).session_id)
        return {}

    async def finish(self, request: Request) -> Json:
        """End a session. If its client failed, unsaved steps are saved."""
        has_failed = b'"success"' not in await read_body(request)
        if session := self._sessions.pop(request.path_params["id"], None):
            await session.end(timeout=None, save_unsaved=has_failed)
        return {}

    async def sessions(self, request: Request) -> Json:
        """List the open sessions."""
        return {"sessions": [*self._sessions]}

    async def session(self, request: Request) -> Json:
        """List a session's models and samplers."""
        session = self._session(request.path_params["id"])
        return {"training_run_ids": [*session.models], "sampler_ids": [*session.samplers]}

    async def get_info(self, request: Request) -> Json:
        """Describe a model."""
        id, base = (await _parse_body(request, types.GetInfoRequest)).model_id, self._shared.base_model
        arch = self._shared.backbone.files.config.model_type
        about = {"arch": arch, "model_name": base, "tokenizer_id": base}
        rank = self._session(id).model(id).run.rank
        return {"model_id": id, "model_name": base, "model_data": about, "is_lora": True, "lora_rank": rank}

    async def create_sampling_session(self, request: Request) -> Json:
        """Open a sampler on the base model or on a checkpoint."""
        body = await _parse_body(request, types.CreateSamplingSessionRequest)
        return await self._session(body.session_id).create_sampling_session(body)

    async def sampler(self, request: Request) -> Json:
        """Describe a sampler."""
        path = self._session(id := request.path_params["id"]).sampler(id).path
        return {"sampler_id": id, "base_model": self._shared.base_model, "model_path": path}

    async def enqueue_new_model(self, kind: type[BaseModel], action: Action, request: Request) -> Json:
        """Queue an action that creates a model."""
        body: Any = await _parse_body(request, kind)
        session = self._session(body.session_id)
        id = f"{session.id}:train:{body.model_seq_id}"
        session.futures.submit(id, partial(action, session, id, body), queue=id)
        return {"request_id": id}

    async def enqueue_on_model(self, kind: type[BaseModel], action: Action, request: Request) -> Json:
        """Queue an action on an existing model."""
        return self._enqueue(action, await _parse_body(request, kind))

    async def forward_backward(self, request: Request) -> Json:
        """Parse a protobuf request for a forward and backward pass, and queue it."""
        try:
            if "protobuf" not in request.headers.get("content-type", ""):
                raise DecodeError("older clients send JSON. Upgrade the tinker package")
            body = await read_body(request)
            await asyncio.to_thread(check_field_count, body, proto.ForwardBackwardRequest.DESCRIPTOR)
            message = proto.ForwardBackwardRequest.FromString(body)
        except DecodeError as error:
            raise InvalidRequestError(
                f"The request is not a ForwardBackwardRequest in protobuf: {error}."
            ) from None
        return self._enqueue(TinkerSession.forward_backward, message)

    async def asample(self, request: Request) -> Json:
        """Start sampling, and return the ids of the request and its sequences."""
        body = await _parse_body(request, types.SampleRequest)
        if body.sampling_session_id is None or body.seq_id is None:
            raise InvalidRequestError("sampling_session_id and seq_id are required.")
        if not 0 < body.num_samples <= MAX_SAMPLES:
            raise InvalidRequestError(f"num_samples must be from 1 to {MAX_SAMPLES}, not {body.num_samples}.")
        session, id = self._session(body.sampling_session_id), f"{body.sampling_session_id}:{body.seq_id}"
        sequences = [f"{id}:{number}" for number in range(body.num_samples)]
        session.futures.submit(id, partial(session.asample, sequences, body))
        return {"request_id": id, "sample_sequence_ids": sequences}

    async def retrieve(self, request: Request) -> Json | Response:
        """Long-poll for a request's result."""
        id = (await _parse_body(request, types.FutureRetrieveRequest)).request_id
        try:
            result = await self._session(id).futures.fetch(id, _LONG_POLL_SECONDS)
        except InvalidRequestError as error:
            return failed_result(str(error))
        if result is None:
            return JSONResponse({"type": "try_again", "request_id": id, "queue_state": "active"}, 408)
        return Response(result, media_type="application/x-protobuf") if isinstance(result, bytes) else result

    async def cancel(self, request: Request) -> Json:
        """Cancel a sample request. No other can be cancelled, as half a backward pass cannot be undone."""
        id = (await _parse_body(request, types.FutureRetrieveRequest)).request_id
        if ":sample:" in id and (session := self._sessions.get(id.partition(":")[0])):
            session.futures.cancel(id)
        return {}

    def _enqueue(self, action: Action, body: Any) -> Json:
        """Queue an action behind its model's earlier ones.

        A client sends a model's next request only once this one is acknowledged, so they come in order.
        """
        if not body.seq_id:
            raise InvalidRequestError("seq_id is required, and counts from 1.")
        session, id = self._session(body.model_id), f"{body.model_id}:{body.seq_id}"
        session.futures.submit(id, partial(action, session, body), queue=body.model_id)
        return {"request_id": id, "model_id": body.model_id}

    def _session(self, id: str) -> TinkerSession:
        """Find a session by its id, or by that of its model, sampler or request, which begins with it."""
        if not (session := self._sessions.get(id.partition(":")[0])):
            silent = f"was silent for {SESSION_TIMEOUT_SECONDS:g} s"
            cause = f"was finished, {silent}, or is from before the server started"
            fix = "Go on from a checkpoint, in a new one"
            raise HttpError(404, f"The session of {id!r:.200} {cause}. {fix}.")
        session.last_seen = time.monotonic()
        return session

    async def _sweep(self) -> None:
        """Periodically drop fetched results, end silent sessions and delete expired checkpoints."""
        while True:
            await asyncio.sleep(SWEEP_INTERVAL_SECONDS)
            for session in [*self._sessions.values()]:
                session.futures.evict_fetched(time.monotonic() - _RESULT_TTL_SECONDS)
                if time.monotonic() - session.last_seen > SESSION_TIMEOUT_SECONDS:
                    await self._end(session, "A session went silent")
            try:
                self._shared.store.delete_expired()
            except OSError as error:
                log.warning("An expired checkpoint could not be deleted: %s", error)

    async def _end(self, session: TinkerSession, reason: str) -> None:
        self._sessions.pop(session.id, None)
        try:
            for path in await session.end(timeout=SWEEP_INTERVAL_SECONDS, save_unsaved=True):
                log.warning("%s. Its unsaved steps are kept for a day as %s.", reason, path)
        except Exception as error:
            log.error("%s, and its unsaved steps could not be kept.", reason, exc_info=error)


async def _parse_body(request: Request, kind: type[M]) -> M:
    body = await read_json_body(request)
    if len(body) > INLINE_CHARACTERS:
        return await asyncio.to_thread(kind.model_validate_json, body)
    return kind.model_validate_json(body)


def open_routes(engine: Engine, state: Path) -> tuple[dict[str, Handler], SessionRoutes]:
    """Open the state folder, and return the handlers by method and path, with the sessions behind them."""
    store, tokens = CheckpointStore(state), engine.plan.micro_batch_tokens
    shared = SharedResources(engine.backbone, engine.sampler, tokens, store, SnapshotCache(engine.backbone))
    sessions, checkpoints = SessionRoutes(shared), CheckpointRoutes(store)
    new_model, on_model = sessions.enqueue_new_model, sessions.enqueue_on_model
    routes: dict[str, Handler] = {
        "GET healthz": partial(_constant, {"status": "ok"}),
        "POST client/config": partial(_constant, _CLIENT_CONFIG),
        "POST client/dynamic_config": partial(_constant, {"sample_cancel_enabled": True}),
        "POST telemetry": partial(_constant, {"status": "accepted"}),
        "GET get_server_capabilities": sessions.capabilities,
        "POST create_session": sessions.create_session,
        "POST session_heartbeat": sessions.heartbeat,
        "GET sessions": sessions.sessions,
        "GET sessions/{id}": sessions.session,
        "POST sessions/{id}/finish": sessions.finish,
        "POST create_model": partial(new_model, types.CreateModelRequest, TinkerSession.create_model),
        "POST load_weights": partial(new_model, types.LoadWeightsRequest, TinkerSession.load_weights),
        "POST get_info": sessions.get_info,
        "POST forward_backward": sessions.forward_backward,
        "POST optim_step": partial(on_model, types.OptimStepRequest, TinkerSession.optim_step),
        "POST save_weights": partial(on_model, types.SaveWeightsRequest, TinkerSession.save_weights),
        "POST save_weights_for_sampler": partial(
            on_model, types.SaveWeightsForSamplerRequest, TinkerSession.save_weights_for_sampler
        ),
        "POST save_weights_external": partial(
            on_model, types.SaveWeightsExternalRequest, TinkerSession.save_weights_external
        ),
        "POST create_sampling_session": sessions.create_sampling_session,
        "GET samplers/{id}": sessions.sampler,
        "POST asample": sessions.asample,
        "POST retrieve_future": sessions.retrieve,
        "POST cancel_future": sessions.cancel,
        "GET training_runs": checkpoints.runs,
        "GET training_runs/{run}": checkpoints.run,
        "GET training_runs/{run}/checkpoints": checkpoints.checkpoints_of_run,
        "GET checkpoints": checkpoints.checkpoints,
        "POST weights_info": checkpoints.weights_info,
        f"DELETE {_CHECKPOINT}": checkpoints.delete,
        f"PUT {_CHECKPOINT}/ttl": checkpoints.set_ttl,
        f"GET {_CHECKPOINT}/external_weights_urls": checkpoints.download_urls,
        "GET download/{folder}/{until:int}/{sign}/{file}": checkpoints.download,
    }
    return routes, sessions


async def _constant(result: Json, request: Request) -> Json:
    return result
