"""`sapwood.load`: a run's trained model, to talk to."""

import itertools
import os
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sapwood.api.jobs import trained_weights
from sapwood.contracts.episodes import Message
from sapwood.contracts.errors import InputError, Refused
from sapwood.contracts.sampling import Sampler
from sapwood.contracts.seeds import derive_seed
from sapwood.gateway.chat import Chat, ChatSettings
from sapwood.gateway.openai_chat import checked_messages
from sapwood.manifest.loading import RUN_MANIFEST, load_manifest
from sapwood.rollout.prompt_agent import prompt_messages
from sapwood.runs.results import Run
from sapwood.trace.template import ChatTemplate
from sapwood.training.interrupts import run_to_end


class Policy:
    """A trained model. `sapwood.load` makes one."""

    def __init__(self, sampler: Sampler, template: ChatTemplate, settings: ChatSettings) -> None:
        self._sampler, self._template, self._settings = sampler, template, settings
        self._calls = itertools.count()
        self._turn = threading.Lock()  # each call runs an event loop of its own, and the sampler serves one

    def chat(
        self, messages: str | Sequence[Message], *, temperature: float = 0.0, max_tokens: int | None = None
    ) -> str:
        """The reply to a user's text, or to a conversation. It is greedy unless given a temperature."""
        settings = replace(
            self._settings,
            seed=derive_seed(self._settings.seed, next(self._calls)),
            temperature=temperature,
            max_tokens=max_tokens or self._settings.max_tokens,
        )
        try:
            checked = checked_messages(prompt_messages(messages))
            with self._turn:
                [choice] = run_to_end(Chat(self._sampler, self._template, settings).complete(checked))
        except Refused as refusal:
            raise InputError(str(refusal)) from None
        return choice.call.reply


def load(run: Run | str | os.PathLike[str], *, device: str = "auto") -> Policy:
    """The policy of a run's latest checkpoint."""
    from sapwood.engine.assembly import start_engine
    from sapwood.engine.loading import open_model

    run = Run(Path(run))
    manifest = load_manifest(run.path / RUN_MANIFEST, {"model": {"device": device}})
    checkpoint, files = trained_weights(run), open_model(manifest.model)
    engine = run_to_end(start_engine(manifest, files, checkpoint))
    sampling = manifest.sampling
    settings = ChatSettings(manifest.seed, sampling.max_tokens, stop=tuple(sampling.stop))
    return Policy(engine.sampler, files.template, settings)
