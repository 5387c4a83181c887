"""Validation of the settings that a backend, sampler or cluster does not support."""

from collections.abc import Iterator
from importlib.util import find_spec

from sapwood.config.backends import TINKER_ALPHA, ExternalTrainerSettings, SlimeSettings, TinkerSettings
from sapwood.config.manifest import Manifest
from sapwood.config.samplers import BaseSamplerSettings
from sapwood.config.section import Section
from sapwood.config.training import CPU_BATCH_TOKENS
from sapwood.core.episodes import Split
from sapwood.core.errors import Problem

_UNSUPPORTED_ON_TINKER = (
    *(f"model.{key}" for key in ("device", "dtype", "attention", "quantize", "checkpointing", "offload")),
    *("model.experts.", "model.lora.targets", "sampler.", "train.micro_batch_tokens", "parallel"),
    *("algorithm.entropy_bonus", "population"),
)
_SUPPORTED_BY_TRAINERS = (
    *("version", "seed", "backend.", "tasks.", "agent", "env", "terminal", "reward", "sampling.", "rollout."),
    *(f"model.{key}" for key in ("name", "context", "lora", "chat_template")),
    *(f"algorithm.{key}" for key in ("lr", "betas", "eps", "weight_decay", "max_grad_norm")),
    *(f"algorithm.{key}" for key in ("name", "group_size", "minibatches", "scale_by_std")),
    *(f"algorithm.{key}" for key in ("clip_low", "clip_high", "kl", "entropy_bonus")),
    *(f"train.{key}" for key in ("steps", "epochs", "tasks_per_step", "checkpoint_every")),
    *(f"eval.{key}" for key in ("every", "samples", "temperature")),
)


def backend_problems(manifest: Manifest, purpose: Split) -> Iterator[Problem]:
    """Yield a problem for each setting that the chosen backend, sampler or cluster does not support.

    verl and slime only train. An evaluation of their manifest uses the built-in engine.
    """
    backend = manifest.backend
    yield from _server_problems(manifest)
    yield from _cluster_problems(manifest)
    if isinstance(backend, TinkerSettings) and not manifest.model.base_url:
        yield from _tinker_problems(manifest, purpose)
    elif isinstance(backend, ExternalTrainerSettings) and purpose == "train":
        fix = f"Remove it, and give {backend.name}'s own setting in backend.args."
        if not manifest.algorithm.external_recipe:
            yield Problem("algorithm.name", f"only grpo is handed to {backend.name}. {fix}")
            return
        for key in _changed_keys(manifest):
            if key != "drift" and not key.startswith(_SUPPORTED_BY_TRAINERS):  # `drift` can only be off
                yield Problem(key, f"this is not handed to {backend.name}. {fix}")
        if isinstance(backend, SlimeSettings) and manifest.model.lora:
            yield Problem("model.lora", "slime trains every weight. Set it to null.")
        if (
            manifest.train.tasks_per_step
            * manifest.rl_algorithm.group_size
            % manifest.rl_algorithm.minibatches
        ):
            yield Problem("algorithm.minibatches", f"in {backend.name} it must divide a step's episodes.")


def _server_problems(manifest: Manifest) -> Iterator[Problem]:
    if not (servers := manifest.servers):
        return
    if servers.colocate and manifest.train.max_staleness:
        fix = "Set train.max_staleness to 0, or give the replicas GPUs of their own."
        yield Problem("sampler.colocate", f"sampler and learner then take turns. {fix}")
    if manifest.algorithm.value_heads and manifest.has_rollouts("eval"):
        problem = f"{servers.name} cannot apply {manifest.algorithm.name}'s value heads. Use builtin."
        yield Problem("sampler", problem)


def _cluster_problems(manifest: Manifest) -> Iterator[Problem]:
    if not manifest.cluster:
        return
    if manifest.parallel and not manifest.parallel.ranks:
        yield Problem("parallel.ranks", "required. On a cluster, say how many to place.")
    servers, ranks = manifest.servers, manifest.parallel.ranks if manifest.parallel else 1
    if servers and servers.colocate and (servers.urls or servers.gpus > 1 or servers.replicas != ranks):
        fix = f"Set sampler.replicas to {ranks}, with one GPU each and no urls."
        yield Problem("sampler.colocate", f"on a cluster, each rank shares its GPU with one replica. {fix}")


def _tinker_problems(manifest: Manifest, purpose: Split) -> Iterator[Problem]:
    if not find_spec("tinker"):
        yield Problem("backend", "it needs Sapwood's tinker extra, or: pip install tinker")
    for key in _changed_keys(manifest):
        if key.startswith(_UNSUPPORTED_ON_TINKER):
            yield Problem(key, "the Tinker API has no such thing. Remove it, or train with backend: builtin.")
    if not manifest.model.lora or manifest.model.lora.alpha != TINKER_ALPHA:
        problem = f"the Tinker API trains LoRA with an alpha of {TINKER_ALPHA}, and nothing else."
        yield Problem("model.lora", problem)
    if (algorithm := manifest.algorithm).needs_critic or algorithm.value_heads:
        problem = f"{algorithm.name} needs value heads, which the Tinker API does not have."
        yield Problem("algorithm.name", problem)
    if purpose == "train" and manifest.has_rollouts("train") and manifest.sampling.temperature != 1:
        yield Problem("sampling.temperature", "a Tinker server trains at 1. eval.temperature may differ.")


def _changed_keys(section: Section, prefix: str = "") -> Iterator[str]:
    """Yield the keys that do not have their default value."""
    for key, field in type(section).model_fields.items():
        value = getattr(section, key)
        if isinstance(value, BaseSamplerSettings) and type(value) is not type(field.default):
            yield f"{prefix}{key}.name"
        elif isinstance(value, Section) and field.default is not None:
            yield from _changed_keys(value, f"{prefix}{key}.")
        elif value != field.default and not (key.endswith("batch_tokens") and value == CPU_BATCH_TOKENS):
            yield prefix + key
