"""A run's watch on its drift: it asks the starting model once, and compares the trained model with that."""

import logging
import math
from collections.abc import Awaitable, Sequence
from typing import TypeVar

from sapwood.config.manifest import Manifest
from sapwood.core.errors import InputError, RunError
from sapwood.core.learning import Example, LearnerGroup
from sapwood.core.sampling import DEFAULT_ADAPTER, Sampler, SampleRequest
from sapwood.gateway.templates.chat_template import ChatTemplate
from sapwood.runs.drift import STARTING_REPLIES, Drift, DriftReply, has_answer, is_forgetting
from sapwood.runs.folder import RunFolder
from sapwood.runs.results import Metrics
from sapwood.training.collector import gather_or_cancel
from sapwood.training.drift.answers import LONG_ANSWER, SHORT_ANSWER, AnswerReader
from sapwood.training.drift.prompts import GeneralPrompt, read_general_prompts
from sapwood.training.drift.replies import (
    TOP_LOGPROBS,
    Reply,
    as_examples,
    load_replies,
    sample_reply,
    save_replies,
    top_k_kl,
)
from sapwood.training.population import Population

T = TypeVar("T")
log = logging.getLogger(__name__)
_REPLAYED_REPLY = 24
_UNFIT = "no general prompt fits this model's context and vocabulary"
_NOT_ASKED = "the starting model was not asked these prompts, and training has changed it since"


class DriftMonitor:
    """Measures a run's drift on general prompts, and supplies each step's examples to replay.

    It uses only the `Sampler` and `Learner` protocols, and draws no random number. The starting model's
    replies are kept in the whole run's folder, so a resumed run and a later stage need no copy of it.
    """

    def __init__(
        self,
        manifests: Sequence[Manifest],
        folder: RunFolder,
        step: int,
        population: Population,
        sampler: Sampler,
        template: ChatTemplate,
    ) -> None:
        """`manifests` has this stage's and then the later ones'. `step` is the one that it begins from."""
        self._manifest, self._folder, self._population = manifests[0], folder, population
        self._sampler, self._template, self._reader = sampler, template, AnswerReader(template)
        self._is_at_start = step == 0 and not folder.stage
        self._stages = [*map(read_general_prompts, manifests if self._is_at_start else manifests[:1])]
        self._prompts = self._stages[0]
        self._starting = {} if self._is_at_start else load_replies(folder.root / STARTING_REPLIES)
        self._is_measuring = bool(self._prompts.probe) and not folder.is_trial
        self._last_kl: tuple[int, LearnerGroup, dict[str, float]] | None = None
        if not self._is_at_start:
            self._check_replay(_NOT_ASKED)

    def replay(self, step: int) -> list[Example]:
        """Return the examples to replay in a step, which follow from its number."""
        if not ((settings := self._manifest.drift) and settings.replay):
            return []
        replies = [reply for _, reply in self._asked(self._prompts.replay)]
        positions = range((step - 1) * settings.replay, step * settings.replay)
        return as_examples([replies[at % len(replies)] for at in positions], settings.replay_weight)

    async def begin(self) -> None:
        """Have the starting model answer every stage's prompts, unless an earlier process or stage has."""
        if self._is_at_start:
            if any(stage.replay for stage in self._stages):
                log.info("The starting model answers the prompts to replay.")
            for stage in self._stages:
                await self._ask_starting_model(stage.replay, is_probe=False)
            self._check_replay(_UNFIT)
            for stage in () if self._folder.is_trial else self._stages:
                await self._unless_failing(self._ask_starting_model(stage.probe, is_probe=True))
            if self._starting:
                save_replies(self._folder.root / STARTING_REPLIES, self._starting)
        if self._is_measuring and not self._asked(self._prompts.probe):
            self._is_measuring = False
            log.info("Drift is not measured: %s.", _UNFIT if self._is_at_start else _NOT_ASKED)

    async def metrics(self, step: int) -> Metrics:
        """Return the metric `drift` of a step that has just been taken, if it is one that is evaluated."""
        every = self._manifest.eval.every
        is_due = step == self._manifest.train.steps or (every and step % every == 0)
        if self._is_measuring and is_due and (kls := await self._unless_failing(self._kls(step))):
            return {"drift": max(kls.values())}
        return {}

    async def record(self, step: int) -> None:
        """Record the drift after a step, with the trained model's replies, unless that has been done."""
        last = self._folder.result.drift
        if not self._is_measuring or step == 0 or (last and last.step == step):
            return
        if drift := await self._unless_failing(self._examine(step)):
            self._folder.log_drift(drift)
            log.info("Drift after step %d: %s", step, drift.summary())

    async def _ask_starting_model(self, prompts: Sequence[GeneralPrompt], is_probe: bool) -> None:
        room = self._sampler.context - (SHORT_ANSWER if is_probe else _REPLAYED_REPLY)
        new = {prompt.key: prompt for prompt in prompts if prompt.key not in self._starting}
        encoded = ((each, each.encode(self._template, room)) for each in new.values())
        asked = [(prompt, ids) for prompt, ids in encoded if ids]
        replies = await self._sample(DEFAULT_ADAPTER, 0, asked, is_probe)
        self._starting |= {prompt.key: reply for (prompt, _), reply in zip(asked, replies, strict=True)}

    async def _kls(self, step: int) -> dict[str, float]:
        """Return the KL divergence of each of the leader's learners. A PBT step may change who that is."""
        group = self._population.leader.learner_group
        if not (self._last_kl and self._last_kl[0] == step and self._last_kl[1] is group):
            asked = self._asked(self._prompts.probe)
            examples = as_examples([self._reader.measured_part(reply) for _, reply in asked])
            kls = {}
            for name, learner in group.learners.items():
                kls[name] = max((await learner.measure(examples, top_k_kl)).loss, 0.0)
            if not all(map(math.isfinite, kls.values())):
                raise RunError("the model's outputs are not finite.")
            self._last_kl = step, group, kls
        return self._last_kl[2]

    async def _examine(self, step: int) -> Drift:
        kls, asked = await self._kls(step), self._asked(self._prompts.probe)
        name = max(kls, key=kls.__getitem__)
        prompts = [(prompt, tuple(reply.prompt)) for prompt, reply in asked]
        trained = await self._sample(name, step, prompts, is_probe=True)
        replies, answered = [], 0
        for (prompt, starting), reply in zip(asked, trained, strict=True):
            before, after = (self._reader.answer(prompt, each) for each in (starting, reply))
            is_lost = False
            if before is not None and after is not None and has_answer(before, prompt.answers, before):
                answered, is_lost = answered + 1, not has_answer(after, prompt.answers, before)
            before, after = (
                self._reader.text(each.tokens[:LONG_ANSWER]) if answer is None else answer
                for answer, each in ((before, starting), (after, reply))
            )
            replies.append(DriftReply(prompt=prompt.text, before=before, after=after, is_lost=is_lost))
        lost = sum(reply.is_lost for reply in replies)
        return Drift(
            step=step,
            kl=kls[name],
            answered=answered,
            lost=lost,
            forgot=is_forgetting(kls[name], len(replies), answered, lost),
            role=None if name == DEFAULT_ADAPTER else name.removeprefix("roles/"),
            replies=tuple(replies),
        )

    async def _sample(
        self,
        name: str,
        step: int,
        prompts: Sequence[tuple[GeneralPrompt, tuple[int, ...]]],
        is_probe: bool,
    ) -> list[Reply]:
        """Sample a reply to each prompt with the present weights of one of the leader's learners."""
        if not prompts:
            return []
        group = self._population.leader.learner_group
        if not self._manifest.has_rollouts("train"):  # the RL loop keeps the sampler up to date itself
            await self._sampler.update_weights(group.learners[name], step)

        async def reply_to(prompt: GeneralPrompt, ids: tuple[int, ...]) -> Reply:
            request = SampleRequest(
                ids,
                SHORT_ANSWER if is_probe else _REPLAYED_REPLY,
                stop_ids=self._template.stop_ids,
                adapter=group.adapter_name_map.get(name, name),
                top_logprobs=0 if step else TOP_LOGPROBS,
            )
            return await sample_reply(
                self._sampler,
                request,
                lambda reply: self._reader.tokens_wanted(prompt, reply) if is_probe else 0,
            )

        replies = await gather_or_cancel(reply_to(*each) for each in prompts)
        await group.free_kv_cache()  # or the next rollouts would find a prefix in it, and round differently
        return replies

    def _asked(self, prompts: Sequence[GeneralPrompt]) -> list[tuple[GeneralPrompt, Reply]]:
        return [(prompt, self._starting[prompt.key]) for prompt in prompts if prompt.key in self._starting]

    def _check_replay(self, reason: str) -> None:
        if self._prompts.replay and not self._asked(self._prompts.replay):
            raise InputError(f"{reason}. Remove this, or start a new run.", "drift.replay")

    async def _unless_failing(self, measure: Awaitable[T]) -> T | None:
        try:
            return await measure
        except Exception as error:  # no reason to lose a run
            if self._is_measuring:
                log.warning("Drift cannot be measured, and the run goes on without: %r", error)
            self._is_measuring = False
            return None
