"""Putting together the built-in sampler and learner that a manifest describes."""

from dataclasses import dataclass
from pathlib import Path

from sapwood.contracts.seeds import derive_seed
from sapwood.engine.adapter_files import load_adapter
from sapwood.engine.backbone import Backbone, compute
from sapwood.engine.learner import BuiltinLearner
from sapwood.engine.loading import ModelFiles
from sapwood.engine.sampler import BuiltinSampler
from sapwood.manifest.schema import Manifest


@dataclass(frozen=True)
class Engine:
    sampler: BuiltinSampler
    learner: BuiltinLearner


async def start_engine(
    manifest: Manifest, files: ModelFiles, checkpoint: Path | None = None, *, resume: bool = False
) -> Engine:
    """Loads the model, and publishes its first weights, or a checkpoint's, as version 0.

    `resume` also restores the checkpoint's optimizer.
    """

    def build() -> Engine:
        backbone, adapter = Backbone(files), None
        if backbone.layers and manifest.model.lora:
            adapter = backbone.layers.new_adapter(manifest.model.lora, derive_seed(manifest.seed, "adapter"))
            if manifest.model.adapter and not checkpoint:
                load_adapter(adapter, Path(manifest.model.adapter))
        learner = BuiltinLearner(backbone, adapter, manifest.train.micro_batch_tokens)
        return Engine(BuiltinSampler(backbone, manifest.sampler), learner)

    engine = await compute(build)
    if checkpoint:
        await (
            engine.learner.load(checkpoint) if resume else compute(engine.learner.load_weights, checkpoint)
        )
    await engine.learner.publish(0)
    return engine
