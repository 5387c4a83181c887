"""Environments written for the real OpenEnv. With a name and a port, its own server serves one."""

import sys

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Say(Action):
    message: str


class Move(Action):
    row: int
    column: int


class Heard(Observation):
    text: str


class Digits(Environment[Say, Heard, State]):
    state = State()

    def reset(self, seed=None, **_):
        self.turns = 0
        return Heard(text=f"go {seed % 7}")

    def step(self, action, **_):
        self.turns += 1
        return Heard(text="again", reward=sum(map(str.isdigit, action.message)), done=self.turns == 2)


class Board(Digits):
    def step(self, action: Move):
        raise NotImplementedError

    async def step_async(self, action):
        return Heard(text="moved", reward=action.row * action.column, done=True)


class Adder(MCPEnvironment):
    state = State()

    def __init__(self):
        server = FastMCP("adder")

        @server.tool
        def add(a: int, b: int) -> int:
            """Adds."""
            return a + b

        super().__init__(server)

    def reset(self, **_):
        return Observation()

    def _step_impl(self, action, **_):
        raise NotImplementedError


if __name__ == "__main__":
    name, port = sys.argv[1:]
    kinds = {"Digits": (Say, Heard), "Board": (Move, Heard), "Adder": (CallToolAction, CallToolObservation)}
    uvicorn.run(create_fastapi_app(globals()[name], *kinds[name]), port=int(port), log_level="error")
