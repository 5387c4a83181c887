"""Environments and tools as users write them."""

import asyncio
import random
import sqlite3
import time
from pathlib import Path
from random import randint

import numpy as np

import sapwood


class Counter:
    """Pays the number that it is told, until "stop"."""

    def __init__(self, scale=1):
        self.scale, self.connection = scale, sqlite3.connect(":memory:")  # which only its own thread may use

    def reset(self, seed=None, options=None):
        self.turn, self.task = 0, options
        return [{"role": "system", "content": "Count."}, {"role": "user", "content": f"start {seed}"}], {}

    def step(self, action):
        self.turn += self.connection.execute("SELECT 1").fetchone()[0]
        time.sleep(self.task.get("sleep", 0))
        reward = float(action) * self.scale if action.isdigit() else 0
        return f"turn {self.turn}", sapwood.Reward(reward, {"turns": 1}), action == "stop", False, {}

    def close(self):
        self.connection.close()
        if "closed" in self.task:
            Path(self.task["closed"]).touch()


class AsyncCounter(Counter):
    async def reset(self, task):
        self.connection = sqlite3.connect(":memory:")
        return super().reset(task["seed"], task)

    async def step(self, action):
        await asyncio.sleep(0)
        return super().step(action)

    async def close(self):
        super().close()


class Dice:
    """Uses the global generators, and gives way to other episodes between its draws."""

    def reset(self, seed):
        random.seed(seed)
        return self.step("")[0]

    def step(self, action):
        draws = []
        for draw in (random.random, np.random.rand, lambda: randint(0, 10**9)):
            time.sleep(0.005)
            draws.append(draw())
        return str(draws), 0, action == "stop", False, {}


class Faulty:
    def reset(self, task):
        self.task = task
        return task.get("reset", "go")

    def step(self, action):
        if (marker := Path(self.task.get("marker", "/"))).exists():
            return self.task.get("step", ("", 1, True, False, {}))
        marker.touch()
        time.sleep(self.task.get("sleep", 0))
        raise KeyError("the first time")


class Shop:
    def __init__(self):
        self.tools = [self.buy, self.pay]

    def reset(self):
        self.basket = 0
        return "Buy three."

    def buy(self, count: int):
        """Adds to the basket."""
        self.basket += count
        return {"basket": self.basket}

    async def pay(self):
        return sapwood.Step("paid", float(self.basket == 3), terminated=True)

    def step(self, action):
        return "Use the tools.", -0.5, False, False, {}


class Vault:
    def reset(self):
        self.tools = [self.unlock]
        return "Open it."

    def unlock(self):
        self.tools = [self.take]

    def take(self):
        return sapwood.Step("yours", 1, terminated=True)

    def step(self, action):
        return sapwood.Step(terminated=True)


class Digits:
    """Something that a tiny model can learn: each of two replies pays its share of digits."""

    def reset(self, seed):
        self.turns = 0
        return f"go {seed % 7}"

    def step(self, action):
        self.turns += 1
        return "again", sum(map(str.isdigit, action)) / 8, self.turns == 2, False, {}


def divide(a: float, b: float = 2) -> float:
    """Divides a by b."""
    return a / b


async def fetch(page: str):
    raise ConnectionResetError


def said_length(task, result):
    return len(result)
