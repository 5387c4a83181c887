"""Building the engine that a manifest describes: the sampler, the learners and any teacher."""

import logging
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from sapwood.config.manifest import Manifest
from sapwood.config.rollout import RoleSettings
from sapwood.core.episodes import DEFAULT_ROLE
from sapwood.core.errors import InputError, suggest
from sapwood.core.sampling import DEFAULT_ADAPTER
from sapwood.core.seeds import derive_seed
from sapwood.engine.compute_thread import on_compute_thread
from sapwood.engine.cpu.heap import trim_heap
from sapwood.engine.device_defaults import plan_on_device
from sapwood.engine.distributed.ranks import SINGLE_RANK, Ranks
from sapwood.engine.inference.sampler import BuiltinSampler
from sapwood.engine.learner.critic import CriticLearner
from sapwood.engine.learner.learner import BuiltinLearner
from sapwood.engine.learner.teacher import open_teacher, teacher_learner
from sapwood.engine.learner.value_guided import ValueGuidedLearner
from sapwood.engine.memory_estimate import MemoryPlan, can_reuse_activations
from sapwood.engine.model.backbone import Backbone
from sapwood.engine.model.files import ModelFiles, open_model
from sapwood.engine.model.value_heads import warn_if_value_heads_unused
from sapwood.gateway.templates.chat_template import ChatTemplate

log = logging.getLogger(__name__)
_LearnerFactory = Callable[..., BuiltinLearner]


@dataclass(frozen=True)
class Engine:
    """The built-in sampler with all of a run's learners. It implements `LearnerGroup`.

    A role's own adapter is named for its folder in a checkpoint, `roles/<role>`.
    """

    sampler: BuiltinSampler
    learners: Mapping[str, BuiltinLearner]
    frozen: Mapping[str, BuiltinLearner]
    """Frozen roles' adapters. Checkpoints keep them, since the folder that they came from may go."""
    adapters: Mapping[str, str | None] | None
    """The name of each role's weights, where None is the base model. With no roles listed, it is None."""
    references: Mapping[str, BuiltinLearner]
    auxiliary: Mapping[str, BuiltinLearner]
    """What else checkpoints keep, by folder: critics, and references that began from an adapter."""
    teacher_learner: BuiltinLearner | None
    backbone: Backbone
    manifest: Manifest
    plan: MemoryPlan
    adapter_name_map: Mapping[str | None, str]

    @property
    def learner(self) -> BuiltinLearner:
        """The learner of the shared adapter, or of the whole model."""
        return self.learners[DEFAULT_ADAPTER]

    @property
    def template(self) -> ChatTemplate:
        """The model's chat template."""
        return self.backbone.files.template

    @property
    def backbones(self) -> list[Backbone]:
        """Every distinct model in memory: the policy's, and any full reference or teacher."""
        others = [*self.references.values(), *filter(None, [self.teacher_learner])]
        return [*dict.fromkeys([self.backbone, *(other.backbone for other in others)])]

    def learner_for_role(self, role: str) -> str | None:
        """Return the name of the role's learner, or None if the role is frozen."""
        name = DEFAULT_ADAPTER if self.adapters is None else self.adapters[role]
        return name if name in self.learners else None

    def reference(self, name: str) -> BuiltinLearner:
        """Return a learner's reference model: the weights that it began with."""
        return self.references[name]

    def critic(self, name: str) -> BuiltinLearner:
        """Return a learner's critic."""
        return self.auxiliary[f"critic/{name}"]

    def teacher(self) -> BuiltinLearner:
        """Return the teacher of a distillation."""
        assert self.teacher_learner
        return self.teacher_learner

    async def free_kv_cache(self) -> None:
        """Free the memory that sampling holds, unless a request is running or there is room to keep it."""
        self.sampler.offer_kv_cache()
        if self.manifest.population:  # a single run would gain little, and pays to get the pages back
            await on_compute_thread(trim_heap)

    async def save(self, folder: Path) -> None:
        """Write all that a run needs to resume."""
        for name, learner in {**self.learners, **self.frozen, **self.auxiliary}.items():
            subfolder = folder if name == DEFAULT_ADAPTER else folder / name
            subfolder.mkdir(parents=True, exist_ok=True)
            await learner.save(subfolder)

    async def load(self, folder: Path) -> None:
        """Restore the trained weights and the optimizers that `save` wrote."""
        critics = {name: other for name, other in self.auxiliary.items() if isinstance(other, CriticLearner)}
        for name, learner in {**self.learners, **critics}.items():
            await learner.load(folder if name == DEFAULT_ADAPTER else folder / name)

    async def sibling(self, number: int, checkpoint: Path | None) -> "Engine":
        """Create another member of a population, which shares all that is not trained with this one."""
        prefix = f"members/{number}/"
        builder = _LearnerBuilder(
            self.manifest, self.backbone, self.plan, checkpoint, resume=True, prefix=prefix
        )
        learners = await builder.trained_policies()
        auxiliary = {**self.auxiliary, **await builder.critics(learners)}
        adapter_name_map: dict[str | None, str] = {name: prefix + name for name in learners}
        return replace(self, learners=learners, auxiliary=auxiliary, adapter_name_map=adapter_name_map)


async def start_engine(
    manifest: Manifest,
    files: ModelFiles,
    checkpoint: Path | None = None,
    resume: bool = False,
    training: bool = True,
    teacher: ModelFiles | None = None,
    ranks: Ranks = SINGLE_RANK,
    serving: bool = False,
) -> Engine:
    """Load the model, and publish its initial weights, or a checkpoint's, as version 0.

    `resume` also restores the checkpoint's optimizers. Without `training`, no reference or critic is made.
    `serving` says that requests may come at any time, and not only between a run's steps.
    """
    is_sharded = ranks.world_size > 1 and manifest.is_sharded
    files = replace(files, sampling=manifest.sampling)
    # The other ranks open the files for themselves, and from here on theirs stand in for these.
    await on_compute_thread(ranks.create_with, lambda: files, partial(open_model, files.settings))

    async def load_backbone(model: ModelFiles) -> Backbone:
        return await on_compute_thread(lambda: ranks.create(Backbone, model, ranks, is_sharded))

    # Every model is loaded first, so that the plan divides what is really left.
    backbone = base = await load_backbone(files)
    needs_reference = training and manifest.needs_reference
    if needs_reference and not manifest.model.lora:
        base = await load_backbone(files)
    teacher_backbone = None
    if teacher:
        open_elsewhere = partial(open_teacher, teacher.settings, files)
        await on_compute_thread(ranks.create_with, lambda: teacher, open_elsewhere)
        teacher_backbone = await load_backbone(teacher)
    plan = await on_compute_thread(plan_on_device, manifest, backbone, training, serving)

    builder = _LearnerBuilder(manifest, backbone, plan, checkpoint, resume)
    learners, frozen = await builder.trained_policies(), await builder.frozen_policies()

    references, auxiliary = {}, {}
    if needs_reference:
        for name in learners:
            weights = builder.reference_weights(name)
            references[name] = await replace(builder, backbone=base).learner(f"reference/{name}", weights)
            if weights:
                auxiliary[f"reference/{name}"] = references[name]
    if training:
        auxiliary |= await builder.critics(learners)
    if training and can_reuse_activations(manifest):
        backbone.enable_activation_cache(manifest.builtin_sampler.keep_gb)

    scorer = None
    if teacher_backbone:
        scorer = await on_compute_thread(
            ranks.create, teacher_learner, teacher_backbone, plan.micro_batch_tokens
        )
    sampler = await on_compute_thread(
        BuiltinSampler, backbone, plan.cache_bytes, plan.batch_tokens, plan.keeps_cache
    )
    if sampler.context < backbone.files.context and not plan.is_drift_only:
        log.warning(
            "The KV cache holds %d tokens, which limits the context (sampler.cache_gb).", sampler.context
        )
    for model in filter(None, (backbone, base, teacher_backbone)):
        model.cache_owner = weakref.ref(sampler)
    return Engine(
        sampler=sampler,
        learners=learners,
        frozen=frozen,
        adapters=builder.adapter_names() if manifest.roles else None,
        references=references,
        auxiliary=auxiliary,
        teacher_learner=scorer,
        backbone=backbone,
        manifest=manifest,
        plan=plan,
        adapter_name_map={},
    )


@dataclass(frozen=True)
class _LearnerBuilder:
    """Creates the learners of a run, or of one member of a population, on all ranks."""

    manifest: Manifest
    backbone: Backbone
    plan: MemoryPlan
    checkpoint: Path | None
    resume: bool
    prefix: str = ""
    """What a population's member puts before the names that it publishes its weights under."""

    async def learner(
        self, name: str, weights: Path | None, *seed_keys: str, factory: _LearnerFactory = BuiltinLearner
    ) -> BuiltinLearner:
        """Create a learner and load any weights, with the optimizer's state if the run resumes from them."""
        manifest, backbone = self.manifest, self.backbone
        seed = derive_seed(manifest.seed, "adapter", *seed_keys)
        lora, budget = manifest.model.lora, self.plan.micro_batch_tokens
        published_name = self.prefix + name

        def build() -> BuiltinLearner:
            adapter = backbone.lora_layers.new_adapter(lora, seed) if backbone.lora_layers and lora else None
            return factory(backbone, adapter, budget, published_name)

        learner = await on_compute_thread(lambda: backbone.ranks.create(build))
        if weights and self.resume and self.checkpoint and weights.is_relative_to(self.checkpoint):
            await learner.load(weights)
        elif weights:
            await learner.init_weights_from(weights)
        return learner

    def adapter_names(self) -> dict[str, str | None]:
        """Return the name of each role's weights, where None is the base model."""
        names: dict[str, str | None] = {DEFAULT_ROLE: DEFAULT_ADAPTER}
        for role, settings in self.manifest.roles.items():
            if settings == RoleSettings():
                names[role] = DEFAULT_ADAPTER
            elif settings.frozen and role_weights_path(self.manifest, self.checkpoint, role) is None:
                names[role] = None
            else:
                names[role] = f"roles/{role}"
        return names

    async def trained_policies(self) -> dict[str, BuiltinLearner]:
        """Create and publish the shared policy, and the adapter of each role that trains its own."""
        weights = self.checkpoint or _initial_adapter(self.manifest)
        factory = _policy_learner_class(self.manifest, weights)
        shared = await self.learner(DEFAULT_ADAPTER, weights, factory=factory)
        await shared.publish(0)
        return {DEFAULT_ADAPTER: shared, **await self._role_policies(frozen=False)}

    async def frozen_policies(self) -> dict[str, BuiltinLearner]:
        """Create and publish the adapter of each frozen role that has one."""
        return await self._role_policies(frozen=True)

    async def _role_policies(self, frozen: bool) -> dict[str, BuiltinLearner]:
        learners = {}
        for role, name in self.adapter_names().items():
            if name and name != DEFAULT_ADAPTER and self.manifest.roles[role].frozen == frozen:
                weights = role_weights_path(self.manifest, self.checkpoint, role)
                learners[name] = await self.learner(name, weights, role)
                await learners[name].publish(0)
        return learners

    def reference_weights(self, name: str) -> Path | None:
        """Return the folder of the weights that a learner began with, where None is the base model."""
        if self.checkpoint and (saved := self.checkpoint / "reference" / name).exists():
            return saved
        if name == DEFAULT_ADAPTER:
            return _initial_adapter(self.manifest)
        return role_weights_path(self.manifest, None, name.removeprefix("roles/"))

    async def critics(self, names: Iterable[str]) -> dict[str, BuiltinLearner]:
        """Create a critic for each named learner, by its folder, if the algorithm needs critics."""
        if not self.manifest.algorithm.needs_critic:
            return {}
        critics = {}
        for folder in (f"critic/{name}" for name in names):
            saved = self.checkpoint / folder if self.checkpoint and self.resume else None
            critics[folder] = await self.learner(folder, saved, folder, factory=CriticLearner)
        return critics


def role_weights_path(manifest: Manifest, checkpoint: Path | None, role: str) -> Path | None:
    """Return the folder of a role's weights in a checkpoint, or else at the start of a run.

    None is the base model.
    """
    if manifest.roles and role not in (known := [*manifest.roles, DEFAULT_ROLE]):
        raise InputError(f'there is no role "{role}". {suggest(role, dict.fromkeys(known))}', "roles")
    settings, root = manifest.roles.get(role, RoleSettings()), checkpoint or _initial_adapter(manifest)
    if root is None or settings == RoleSettings():
        return root
    role_folder = root / "roles" / role
    if checkpoint:
        return None if settings.frozen and not role_folder.exists() else role_folder
    # The first adapter may be another run's checkpoint, in which this role had its own.
    return role_folder if settings.adapter == "own" and role_folder.exists() else root


def _initial_adapter(manifest: Manifest) -> Path | None:
    return Path(manifest.model.adapter) if manifest.model.adapter else None


def _policy_learner_class(manifest: Manifest, weights: Path | None) -> _LearnerFactory:
    origin = weights or Path(manifest.model.name)  # after full fine-tuning, a checkpoint is the model
    if value_heads := manifest.algorithm.value_heads:
        seed = derive_seed(manifest.seed, "heads")
        return partial(ValueGuidedLearner, settings=value_heads, seed=seed, origin=origin)
    warn_if_value_heads_unused(origin)
    return BuiltinLearner
