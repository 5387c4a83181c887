"""`sapwood.load`: a run's trained model, to talk to."""

import math
import os
import threading
from collections.abc import Sequence

from sapwood.api.weights import find_weights
from sapwood.contracts.episodes import DEFAULT_ROLE
from sapwood.contracts.errors import InputError, Refused
from sapwood.contracts.messages import Message
from sapwood.gateway.calls import Ask, Chat, complete
from sapwood.gateway.openai_chat import checked_messages
from sapwood.rollout.prompt_agent import prompt_messages
from sapwood.runs.results import Run
from sapwood.training.interrupts import run_to_end


class Policy:
    """A trained model. `sapwood.load` makes one."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._turn = threading.Lock()  # each call runs an event loop of its own, and the sampler serves one

    def chat(
        self,
        messages: str | Sequence[Message],
        *,
        role: str = DEFAULT_ROLE,
        temperature: float = 0.0,
        max_tokens: int | None = None,
    ) -> str:
        """The reply to a user's text, or to a conversation. It is greedy unless given a temperature."""
        if not 0 <= temperature < math.inf:
            raise InputError(f"temperature should be 0 or more, not {temperature}.")
        if max_tokens is not None and max_tokens < 1:
            raise InputError(f"max_tokens should be 1 or more, not {max_tokens}.")
        try:
            checked = checked_messages(prompt_messages(messages))
            ask = Ask(checked, role=role, temperature=temperature, max_tokens=max_tokens)
            with self._turn:
                [call] = run_to_end(complete(self._chat, ask))
        except Refused as refusal:
            raise InputError(str(refusal)) from None
        return call.reply


def load(run: Run | str | os.PathLike[str], *, device: str = "auto", beta: float | None = None) -> Policy:
    """The policy of a run's latest checkpoint. An exported folder or a model's name will do too.

    `beta` is how far a run of ilql follows its values, if not as far as its manifest says.
    """
    guidance = {} if beta is None else {"algorithm": {"beta": beta}}
    return Policy(run_to_end(find_weights(run, [{"model": {"device": device}, **guidance}]).open_chat()))
