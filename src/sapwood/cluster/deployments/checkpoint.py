"""Finding the checkpoint of a run to deploy, and the files that loading it depends on."""

from dataclasses import dataclass
from pathlib import Path

from sapwood.cluster.files.manifest_paths import absolute_path
from sapwood.config.classic import ClassicManifest
from sapwood.config.loading import RUN_MANIFEST, load_any
from sapwood.config.paths import strip_attribute
from sapwood.runs.checkpoint_rule import choose_checkpoint
from sapwood.runs.checkpoints import Checkpoint
from sapwood.runs.results import RESULT


@dataclass(frozen=True)
class DeployableCheckpoint:
    """A checkpoint to deploy, with the files outside its run that it depends on."""

    checkpoint: Path
    reason: str
    """How it stands among its run's checkpoints."""
    dependencies: list[Path]
    """A base model's folder, a chat template, or code."""

    @property
    def run(self) -> Path:
        """The run folder that holds the checkpoint."""
        return self.checkpoint.parent.parent

    @property
    def run_files(self) -> list[Path]:
        """The run's files that a deployment needs: the checkpoint, the manifest and the result."""
        return [self.checkpoint, self.run / RUN_MANIFEST, self.run / RESULT]


def find_deployable(source: Path, label: str, *, latest: bool) -> DeployableCheckpoint:
    """Find the best or `latest` checkpoint of the run at `source`, which may also be a checkpoint itself.

    `label` names the source in errors.
    """
    chosen = choose_checkpoint(absolute_path(source), latest=latest, label=label)
    Checkpoint(checkpoint := chosen.path, chosen.step).verify()
    manifest = load_any(checkpoint.parent.parent / RUN_MANIFEST)
    if isinstance(manifest, ClassicManifest):
        references = [manifest.network.encoder, manifest.algorithm.name]
    else:
        references = [manifest.model.name if manifest.model.lora else None, manifest.model.chat_template]
    paths = [name for name in references if isinstance(name, str) and name.startswith("/")]
    return DeployableCheckpoint(checkpoint, chosen.reason, [Path(strip_attribute(path)) for path in paths])
