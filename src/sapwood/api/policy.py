"""`sapwood.load`: a run's trained policy, for inference."""

import math
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sapwood.classic.trained import load_predictor
from sapwood.core.episodes import DEFAULT_ROLE
from sapwood.core.errors import InputError, InvalidRequestError
from sapwood.core.interrupts import run_to_end
from sapwood.core.messages import Message
from sapwood.data.images.conversion import images_to_urls
from sapwood.gateway.apis.openai_chat import validate_messages
from sapwood.gateway.protocol import ChatRequest, ChatSession, complete
from sapwood.runs.checkpoint_rule import ChosenCheckpoint, choose_checkpoint
from sapwood.runs.results import Run
from sapwood.runs.s3.cache import download_run
from sapwood.serving.model_source import find_model

if TYPE_CHECKING:
    from sapwood.classic.inference import Predictor


class Policy:
    """A trained model, loaded for inference by `sapwood.load`.

    A language model has `chat`, and a classic RL policy has `act` and `reset`. Threads may share a policy.
    """

    def __init__(
        self, model: "ChatSession | None", actor: "Predictor | None", chosen: ChosenCheckpoint | None
    ) -> None:
        self.checkpoint = chosen.path if chosen else None
        """The run's checkpoint that was loaded, or None for an export or a plain model."""
        self._chat, self._actor = model, actor
        self._lock = threading.Lock()  # each call runs an event loop of its own, and the sampler serves one

    def act(
        self, observation: Any, mask: Any = None, *, agent: Any = None, deterministic: bool = True
    ) -> Any:
        """Choose a classic RL policy's action.

        Args:
            observation: An observation as it is after `env.wrappers`, or a dictionary of them by agent.
            mask: The action mask or the step's `info` that holds it, or a dictionary of them by agent.
            agent: The agent that acts, if the environment has several and `observation` is of one.
            deterministic: Whether to take the best action, instead of sampling one.

        Returns:
            An action as the environment takes it, or a dictionary of them by agent.
        """
        if self._actor is None:
            raise InputError("this is a language model. Use chat().")
        with self._lock:
            return self._actor.act(observation, mask, agent, deterministic)

    def reset(self) -> None:
        """Start a new episode, which clears the state of a recurrent or hierarchical policy."""
        if self._actor:
            self._actor.reset()

    def chat(
        self,
        messages: str | Sequence[Message],
        *,
        role: str = DEFAULT_ROLE,
        temperature: float = 0.0,
        max_tokens: int | None = None,
    ) -> str:
        """Generate a language model's reply.

        Args:
            messages: A user's text, or a conversation in OpenAI's chat format.
            role: The role that answers, if the run trained several.
            temperature: The sampling temperature. 0 is greedy.
            max_tokens: The most tokens to generate. The default follows the run's `sampling.max_tokens`.

        Returns:
            The reply's text, without reasoning and tool calls.
        """
        if self._chat is None:
            raise InputError("this is no language model. Use act().")
        if not 0 <= temperature < math.inf:
            raise InputError(f"temperature should be 0 or more, not {temperature}.")
        if max_tokens is not None and max_tokens < 1:
            raise InputError(f"max_tokens should be 1 or more, not {max_tokens}.")
        listed: Any = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        try:
            checked = validate_messages(images_to_urls(listed, [Path()]))
            request = ChatRequest(checked, role=role, temperature=temperature, max_tokens=max_tokens)
            with self._lock:
                [call] = run_to_end(complete(self._chat, request))
        except InvalidRequestError as refusal:
            raise InputError(str(refusal)) from None
        return call.reply


def load(
    run: Run | str | os.PathLike[str],
    *,
    latest: bool = False,
    device: str = "auto",
    beta: float | None = None,
) -> Policy:
    """Load a trained policy for inference.

    Args:
        run: A run or its folder or `s3://` URL, whose best checkpoint is loaded. It may also be one of a
            run's checkpoints, an exported folder, or a model's name.
        latest: Whether to load a run's latest checkpoint instead of its best.
        device: The torch device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
        beta: For ILQL, how strongly the learned values guide sampling. The default is the run's.

    Raises:
        InputError: If there is nothing to load there.
    """
    guidance = {} if beta is None else {"algorithm": {"beta": beta}}
    folder = download_run(run, skip=["episodes"])
    if actor := load_predictor(folder, [{"train": {"device": device}, **guidance}], latest=latest):
        (chosen := choose_checkpoint(folder.parent if folder.is_file() else folder, latest=latest)).announce()
        return Policy(None, actor, chosen)
    weights = find_model(run, [{"model": {"device": device}, **guidance}], latest=latest)
    if weights.chosen:
        weights.chosen.announce()
    return Policy(run_to_end(weights.open_chat()), None, weights.chosen)
