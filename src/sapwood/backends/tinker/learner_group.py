"""A run's learner group and sampler on a Tinker server."""

import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NoReturn

import tinker

from sapwood.backends.non_streaming import NonStreamingSampler
from sapwood.backends.tinker.learner import TinkerLearner
from sapwood.backends.tinker.session import TinkerClients, call_sdk, context_length, open_session, remote_path
from sapwood.config.backends import TINKER_POINTER, TinkerSettings
from sapwood.config.manifest import Manifest
from sapwood.config.model import ModelSettings
from sapwood.config.rollout import RoleSettings
from sapwood.core.episodes import DEFAULT_ROLE
from sapwood.core.errors import RunError
from sapwood.core.sampling import DEFAULT_ADAPTER, SampleRequest, Token
from sapwood.core.seeds import derive_seed
from sapwood.engine.builder import role_weights_path
from sapwood.engine.model.files import ModelFiles
from sapwood.runs.checkpoints import was_pruned
from sapwood.runs.files import read_record

log = logging.getLogger(__name__)


class TinkerLearnerGroup:
    """The LearnerGroup on a Tinker server.

    Its adapters' names and its checkpoints' folders are those of the built-in engine.
    """

    def __init__(self, server: TinkerClients, manifest: Manifest, files: ModelFiles, context: int) -> None:
        self.sampler = NonStreamingSampler(self._complete, files.template, context)
        self.template = files.template
        self.learners: dict[str, TinkerLearner] = {}
        self.adapters: dict[str, str | None] | None = None
        self.adapter_name_map: Mapping[str | None, str] = {}
        self._server, self._manifest = server, manifest
        self._frozen: dict[str, TinkerLearner] = {}
        """Frozen roles, references and the teacher."""
        self._checkpointed: list[str] = []
        """The names of the frozen learners that checkpoints must hold."""
        self._saved: dict[Path, str] = {}
        """The server's path for each pointer file that this run has written."""

    async def start(
        self, checkpoint: Path | None, resume: bool, training: bool, teacher: ModelSettings | None
    ) -> None:
        """Create a training client for each role, reference and teacher, from `checkpoint` if given."""
        manifest = self._manifest
        names = {
            role: f"roles/{role}" for role, settings in manifest.roles.items() if settings != RoleSettings()
        }
        if manifest.roles:
            self.adapters = {**dict.fromkeys([*manifest.roles, DEFAULT_ROLE], DEFAULT_ADAPTER), **names}
        for role, name in {"": DEFAULT_ADAPTER, **names}.items():
            initial = role_weights_path(manifest, None, role) if role else _adapter_path(manifest.model)
            current = initial
            if checkpoint:
                current = role_weights_path(manifest, checkpoint, role) if role else checkpoint
            learner = await self._create_learner(manifest.model, current, resume and bool(checkpoint), role)
            await learner.publish(0)
            if role and manifest.roles[role].frozen:
                self._frozen[name] = learner
                if current:
                    self._checkpointed.append(name)
                continue
            self.learners[name] = learner
            if training and manifest.needs_reference:
                reference = f"reference/{name}"
                if checkpoint and (checkpoint / reference).exists():
                    initial = checkpoint / reference
                self._frozen[reference] = await self._create_learner(manifest.model, initial, False, role)
                if initial:
                    self._checkpointed.append(reference)
        if teacher:
            await context_length(self._server, teacher.name, "algorithm.teacher")
            self._frozen["teacher"] = await self._create_learner(teacher, _adapter_path(teacher), False, "")
        if checkpoint and resume:
            records = {
                path: read_record(path) for path in checkpoint.parent.glob(f"step-*/**/{TINKER_POINTER}")
            }
            # A copy of a run must not delete what the original points to.
            self._saved = {
                path: record["path"]
                for path, record in records.items()
                if record.get("folder") == str(path.parent.absolute())
            }

    def learner_for_role(self, role: str) -> str | None:
        name = DEFAULT_ADAPTER if self.adapters is None else self.adapters[role]
        return name if name in self.learners else None

    def reference(self, name: str) -> TinkerLearner:
        return self._frozen[f"reference/{name}"]

    def teacher(self) -> TinkerLearner:
        return self._frozen["teacher"]

    def critic(self, name: str) -> NoReturn:
        raise RunError("The Tinker API has no value heads.")

    async def sibling(self, number: int, checkpoint: Path | None) -> NoReturn:
        raise RunError("The Tinker API cannot copy one model into another.")

    async def free_kv_cache(self) -> None:
        """Do nothing, since the server manages its own memory."""

    async def save(self, folder: Path) -> None:
        await self.delete_dropped()
        frozen = {name: self._frozen[name] for name in self._checkpointed}
        for name, learner in (self.learners | frozen).items():
            target = folder if name == DEFAULT_ADAPTER else folder / name
            target.mkdir(parents=True, exist_ok=True)
            await learner.save(target)
            self._saved[target / TINKER_POINTER] = remote_path(target)

    async def load(self, folder: Path) -> None:
        for name, learner in self.learners.items():
            await learner.load(folder if name == DEFAULT_ADAPTER else folder / name)

    async def delete_dropped(self) -> None:
        """Delete from the server the checkpoints that `train.keep_checkpoints` has removed here."""
        for file in [*filter(was_pruned, self._saved)]:
            try:
                await call_sdk(self._server.rest.delete_checkpoint_from_tinker_path, self._saved.pop(file))
            except RunError as error:
                log.warning("An old checkpoint stays on the server. %s", error)

    async def _create_learner(
        self, model: ModelSettings, weights: Path | None, resume: bool, role: str
    ) -> TinkerLearner:
        service = self._server.service
        if weights is None:
            assert self._manifest.model.lora
            rank = self._manifest.model.lora.rank
            seed = derive_seed(self._manifest.seed, "adapter", role) % 2**31
            create = service.create_lora_training_client
            client = await call_sdk(create, model.name, rank, seed, train_unembed=False)
        elif resume:
            restore = service.create_training_client_from_state_with_optimizer
            client = await call_sdk(restore, remote_path(weights))
        else:
            client = await call_sdk(service.create_training_client_from_state, remote_path(weights))
        return TinkerLearner(service, client)

    async def _complete(self, request: SampleRequest) -> list[Token]:
        published = {**self.learners, **self._frozen}[request.adapter or DEFAULT_ADAPTER].published
        assert published
        version, client = published
        settings = tinker.SamplingParams(
            max_tokens=request.max_tokens,
            seed=request.seed % 2**31,
            # The API takes one kind, and either keeps the model's own end of text.
            stop=[*request.stop_strings] or [*request.stop_ids],
            temperature=request.temperature,
            top_k=request.top_k or -1,
            top_p=request.top_p,
        )
        options = {"topk_sample_logprobs": request.top_logprobs} if request.top_logprobs else {}
        prompt = tinker.ModelInput.from_ints([*request.prompt])
        [reply] = (await call_sdk(client.sample, prompt, 1, settings, **options)).sequences
        if not reply.tokens:
            raise RunError("The Tinker server sampled no token.")
        tops = reply.topk_logprobs if options else [()] * len(reply.tokens)
        sampled = zip(reply.tokens, reply.logprobs, tops, strict=True)
        return [Token(id, logprob, version, top=tuple(top)) for id, logprob, top in sampled]


@asynccontextmanager
async def open_tinker_group(
    manifest: Manifest,
    files: ModelFiles,
    checkpoint: Path | None,
    resume: bool,
    training: bool,
    teacher: ModelSettings | None,
) -> AsyncIterator[TinkerLearnerGroup]:
    """Connect to the manifest's Tinker server, and yield the run's learner group."""
    assert isinstance(manifest.backend, TinkerSettings)
    async with open_session(manifest.backend) as server:
        limit = await context_length(server, manifest.model.name, "model.name")
        group = TinkerLearnerGroup(server, manifest, files, min(files.context, limit or files.context))
        await group.start(checkpoint, resume, training, teacher)
        yield group
        await group.delete_dropped()


def _adapter_path(model: ModelSettings) -> Path | None:
    return Path(model.adapter) if model.adapter else None
