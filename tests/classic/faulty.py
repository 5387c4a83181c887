"""An environment that goes wrong. Subprocesses load it, so it imports little."""

import os
import signal

import gymnasium
import numpy as np
from gymnasium import spaces


class Faulty(gymnasium.Env):
    """All goes well for its first 40 steps."""

    observation_space, action_space = spaces.Box(0, 1, (1,), np.float32), spaces.Discrete(2)

    def __init__(self, fault):
        self.fault, self.total = fault, 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.total += 1
        observation, reward = np.ones(1, np.float32), 1
        if self.total > 40:
            if self.fault == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            observation = {"shape": np.zeros(2), "nan": observation * np.nan}.get(self.fault, observation)
            reward = 1 / 0 if self.fault == "raises" else np.inf if self.fault == "reward" else reward
        return observation, reward, self.total % 3 == 0, False, {}
