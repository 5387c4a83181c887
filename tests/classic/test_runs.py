"""Whole runs: the command line, resuming, faults of the environment, and videos."""

import json
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import TransformReward
from safetensors.numpy import load_file
from support.probes import QUICK, Counter, Leavers, Match, mean_return, train_policy
from typer.testing import CliRunner

import sapwood
from sapwood.cli.app import app

DQN = {"name": "dqn", "learning_starts": 8, "batch_size": 8}
FAULTY = f"{Path(__file__).parent}/faulty.py:Faulty"


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def test_train_eval_and_film_from_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command("init", "gymnasium")
    result = json.loads(command("train", "train.env_steps=8200", "eval.episodes=3", "--json").stdout)
    assert result["final"]["reward"] > 3 * result["baseline"]["reward"]
    named = {key: result[key] for key in ("checkpoint", "checkpoint_reason")}
    assert json.loads(command("eval", result["path"], "--json").stdout) == result["final"] | named
    for name in ("it.mp4", "it.gif"):
        assert command("eval", result["path"], "eval.max_steps=4", "--video", name).exit_code == 0
        frames = imageio.mimread(name)
        assert (
            6 <= len(frames) <= 12 and frames[0].shape[:2] == (400, 600) and (frames[0] != frames[-1]).any()
        )
    assert "ends in .mp4 or .gif" in command("eval", result["path"], "--video", "it.txt").stderr
    assert "trains no language model" in command("serve", result["path"]).stderr


def test_a_run_is_repeatable_also_in_subprocesses(tmp_path):
    def weights(name, **settings):
        run = sapwood.train(QUICK, algorithm=DQN, out=tmp_path / name, quiet=True, **settings)
        return (run.checkpoint / "agents.safetensors").read_bytes()

    env = {"name": "CartPole-v1", "count": 3}
    assert weights("a", env=env) == weights("b", env=env | {"workers": 2}) != weights("c", env=env, seed=1)


def test_resuming_keeps_the_buffer_the_normalisers_and_the_optimizer(tmp_path):
    algorithm = DQN | {"normalize_observations": True, "normalize_rewards": True, "prioritized": True}
    run = sapwood.train(QUICK, algorithm=algorithm, env="CartPole-v1", out=tmp_path, quiet=True)
    files = ("replay-0.safetensors", "agents.safetensors")
    before = {key: array for name in files for key, array in load_file(run.checkpoint / name).items()}
    sapwood.train(run.path, train={"env_steps": 72}, resume=True, quiet=True)
    after = {key: array for name in files for key, array in load_file(run.checkpoint / name).items()}
    kept = len(before["rewards"])
    assert np.array_equal(after["obs/vector"][:kept], before["obs/vector"]) and after["counts"][1] == 72
    assert after["0/optimizer.steps"] == before["0/optimizer.steps"] + 2
    assert after["0/obs_normalizer.stats"][0, 0] == before["0/obs_normalizer.stats"][0, 0] + 8 > 60
    assert after["0/reward_normalizer.stats"][0, 0] > before["0/reward_normalizer.stats"][0, 0] > 50
    with pytest.raises(sapwood.InputError, match=r"network\.hidden: .* cannot resume"):
        sapwood.train(run.path, network={"hidden": [9]}, resume=True)


def test_a_loaded_policy_standardises_as_in_training(tmp_path):
    shifted = {
        "name": "RescaleObservation",
        "options": {"min_obs": np.float32([999]), "max_obs": np.float32([1001])},
    }
    env, algorithm = {"name": Match, "wrappers": [shifted]}, {"name": "ppo", "rollout_steps": 16, "lr": 1e-2}
    policy = sapwood.load(
        sapwood.train(env=env, algorithm=algorithm, train={"env_steps": 1000}, out=tmp_path, quiet=True)
    )
    assert [policy.act([999]), policy.act([1001]), policy.act([1001], mask=[1, 0])] == [0, 1, 0]
    with pytest.raises(sapwood.InputError, match=r"has the shape \(2,\)"):
        policy.act([1, 2])


def test_rewards_that_hardly_vary_are_still_told_apart():
    env = {"name": Match, "wrappers": [lambda env: TransformReward(env, lambda reward: reward + 20)]}
    algorithm = {"name": "ppo", "rollout_steps": 16, "lr": 1e-2}
    assert mean_return(train_policy(algorithm, env, 1000), env, 20) == 21


def test_an_option_that_would_be_read_back_otherwise_is_asked_for_again(tmp_path):
    def make(goal, length):
        assert goal == (1, 2)
        return Counter(length)

    env = {"name": make, "options": {"goal": (1, 2), "length": np.int64(2)}}
    run = sapwood.train(QUICK, env=env, out=tmp_path, quiet=True)
    assert "ended before its first update" in (tmp_path / "run.log").read_text()
    with pytest.raises(sapwood.InputError, match=r"env\.options\.goal: this was given in Python"):
        sapwood.evaluate(run, env=make)
    assert sapwood.evaluate(run, env={"name": make, "options": {"goal": (1, 2)}}, quiet=True).reward == 3


def test_masks_come_from_a_vectors_method_too_and_acting_without_one_is_warned_of(tmp_path, caplog):
    class Masked(Counter):
        def action_masks(self):
            return [0, 1]

        def step(self, action):
            assert action == 1
            return super().step(action)

    def make(num_envs):
        return SyncVectorEnv([Masked] * num_envs, autoreset_mode="SameStep")

    policy = sapwood.load(sapwood.train(QUICK, algorithm=DQN, env=make, out=tmp_path, quiet=True))
    assert policy.act([0], {"action_mask": [1, 0]}) == 0 and not caplog.text
    policy.act([0])
    assert "trained with action masks" in caplog.text


def test_several_agents_act_by_name(tmp_path):
    policy = sapwood.load(sapwood.train(QUICK, algorithm="ippo", env=Leavers, out=tmp_path, quiet=True))
    both = policy.act({"early": [1], "late": [1, 1]}, {"early": [0, 1]})
    assert both == {"early": 1, "late": policy.act([1, 1], agent="late")}
    with pytest.raises(sapwood.InputError, match="has the agents early, late"):
        policy.act([1])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("shape", r"has the shape \(2,\)"),
        ("nan", "an observation holds nan"),
        ("reward", "a reward is inf"),
        ("raises", "ZeroDivisionError"),
        ("dies", "killed by SIGKILL"),
    ],
)
def test_a_fault_of_the_environment_stops_the_run_and_saves_what_it_has_learnt(fault, cause, tmp_path):
    env = {"name": FAULTY, "options": {"fault": fault}, "workers": int(fault == "dies")}
    with pytest.raises(sapwood.RunError, match=cause):
        sapwood.train(QUICK, algorithm=DQN, env=env, train={"checkpoint_every": 32}, out=tmp_path, quiet=True)
    assert sapwood.Run(tmp_path).result.status == "failed" and sapwood.load(tmp_path).act([1]) in (0, 1)
    resumed = sapwood.train(tmp_path, resume=True, quiet=True)
    assert [metric["env_steps"] for metric in resumed.metrics] == [32, 40, 64]


def test_a_video_and_a_recording_go_to_folders_that_do_not_exist_yet(tmp_path):
    files = {"video": tmp_path / "new/play.gif", "record": tmp_path / "other/new/steps.hdf5"}
    run = sapwood.train(QUICK, algorithm=DQN, env="CartPole-v1", out=tmp_path / "run", quiet=True)
    sapwood.evaluate(run, eval={"episodes": 1, "max_steps": 2}, quiet=True, **files)
    assert all(file.stat().st_size for file in files.values())


@pytest.mark.outside
def test_ctrl_c_saves_and_transformers_is_never_loaded(tmp_path):
    script = "import atexit, sys; from sapwood.cli.app import main\n"
    script += "atexit.register(lambda: print('transformers' in sys.modules)); main()"
    (tmp_path / "sapwood.yaml").write_text("{env: CartPole-v1, train: {env_steps: 1e9, log_every: 500}}")
    words = [sys.executable, "-c", script, "train", "--out", "run", "-q"]
    with subprocess.Popen(words, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (tmp_path / "run/metrics.jsonl").exists():
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[0].strip(), process.returncode) == ("False", 130)
    run = sapwood.Run(tmp_path / "run")
    assert run.result.status == "interrupted" and run.checkpoint.name == f"step-{len(run.metrics):06d}"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"env": "CartPol-v1"}, "Did you mean: `CartPole`"),
        ({"algorithm": "ppo"}, "env: required"),
        ({"env": Counter, "algorithm": "cql"}, "data: required"),
        ({"env": Counter, "data": "it.h5"}, "ppo learns from env alone"),
        ({"env": Counter, "train": {"updates": 5}}, "as long as train.env_steps says"),
        ({"env": Counter, "algorithm": "dqn", "network": "lstm"}, "lstm is for ppo"),
        ({"env": Counter, "algorithm": {"name": "dqn", "clip": 0.1}}, "It belongs to ppo, ippo"),
        ({"env": Counter()}, "give a function that makes"),
        ({"env": partial(Counter, size=1)}, "unexpected keyword argument 'size'"),
    ],
)
def test_wrong_settings_are_named(settings, cause, tmp_path):
    with pytest.raises(sapwood.InputError, match=cause):
        sapwood.train(out=tmp_path / "run", **settings)
