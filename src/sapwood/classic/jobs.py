"""Whole classic jobs: training in a run folder, and evaluating a checkpoint."""

from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path

from sapwood.classic import video
from sapwood.classic.env_builder import EnvBuilder
from sapwood.classic.envs.sync_vec_env import SyncVecEnv
from sapwood.classic.evaluation import Evaluator
from sapwood.classic.experiment import open_experiment
from sapwood.classic.loop import POSITION, ClassicLoop
from sapwood.classic.offline.recording import DatasetRecorder
from sapwood.classic.policy import MultiAgentPolicy, open_policy
from sapwood.classic.runners.online import env_seed
from sapwood.config.classic import ClassicManifest
from sapwood.core.errors import InputError
from sapwood.core.remote_objects import RemoteObjectFactory
from sapwood.core.seeds import derive_seed
from sapwood.runs.evaluations import Evaluation
from sapwood.runs.files import atomic_path, read_record
from sapwood.runs.folder import RunFolder
from sapwood.runs.lifecycle import RunLifecycle
from sapwood.runs.progress import ProgressDisplay
from sapwood.runs.resuming import check_classic_resumable


def evaluate(
    manifest: ClassicManifest,
    checkpoint: Path | None,
    video_path: Path | None = None,
    record: Path | None = None,
) -> tuple[Evaluation, dict[int, float]]:
    """Evaluate a checkpoint, or an untrained policy, and optionally record a video or a dataset.

    Each episode's return is also given, by the seed that its environment was reset with.
    """
    env_builder = EnvBuilder(manifest, checkpoint, {})
    if not env_builder.has_env:
        raise InputError("this run learnt from data alone. Name an environment to evaluate it in.", "env")
    with (
        closing(env_builder.for_evaluation()) as vec_env,
        open_policy(
            manifest, vec_env.teams, derive_seed(manifest.seed, 0), checkpoint, training=False
        ) as policy,
    ):
        if video_path:
            _record_video(manifest, env_builder, policy, video_path)
        evaluator = Evaluator(manifest, vec_env, env_builder.episodes)
        # A dataset is not of an evaluation's seeds, or what learns from it would be tested on its own data.
        seed = derive_seed(manifest.seed, "record") if record else manifest.seed
        recording = DatasetRecorder(vec_env.teams) if record else None
        [episodes] = evaluator.run_episodes(policy, seed, recording)
        if record and recording:
            with atomic_path(record) as draft:
                recording.write(draft)
        returns = (episode.reward for episode in episodes)
        return evaluator.summarise(episodes), dict(enumerate(returns, env_seed(seed, "eval")))


def _record_video(
    manifest: ClassicManifest, env_builder: EnvBuilder, policy: MultiAgentPolicy, path: Path
) -> None:
    try:
        rendered = SyncVecEnv(env_builder.env(evaluating=True), 1, render_mode="rgb_array")
    except InputError as error:
        raise InputError(
            f'--video needs an environment that takes render_mode="rgb_array".\n{error}'
        ) from None
    with (
        closing(env_builder.for_evaluation(rendered)) as vec_env,
        atomic_path(path) as draft,
        closing(video.VideoRecorder(rendered.envs[0], draft)) as recorder,
    ):
        Evaluator(manifest, vec_env, min(env_builder.episodes, video.EPISODES)).evaluate(policy, recorder)


def train(
    manifest: ClassicManifest,
    folder: RunFolder,
    resume: bool,
    display: ProgressDisplay,
    stopping: Callable[[], bool],
    skills: Mapping[str, Path],
    remote_factory: RemoteObjectFactory | None = None,
) -> None:
    """Train in a run folder, from its latest checkpoint with `resume`.

    When `stopping()` holds, save and return.
    """
    lifecycle = RunLifecycle(manifest, folder, resume)
    if lifecycle.resume:
        check_classic_resumable(manifest, folder.path)
    # A population's other processes are sent the manifest, and a callback may hold what cannot be pickled.
    manifest = manifest.model_copy(update={"callbacks": []})
    saved = lifecycle.checkpoint.path if lifecycle.checkpoint else None
    steps_done = read_record(saved / POSITION)["done"] if saved else 0
    with open_experiment(manifest, saved, steps_done, skills, remote_factory) as experiment:
        lifecycle.begin(display)
        if experiment.pbt:
            experiment.pbt.run_path = folder.path
            experiment.pbt.scheduler.write_lineage(folder.path)
        with lifecycle.recording_status():
            if not ClassicLoop(manifest, experiment, lifecycle, display, steps_done).run(stopping):
                lifecycle.mark_interrupted()
