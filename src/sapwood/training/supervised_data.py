"""A supervised run's batches: rows become examples with a loss, in training and when held out."""

import asyncio
from collections.abc import Sequence
from functools import partial

from sapwood.config.algorithms import SupervisedAlgorithm
from sapwood.core.episodes import Split, Trace
from sapwood.core.errors import InputError
from sapwood.core.learning import (
    Accumulated,
    Columns,
    EncodedRow,
    Example,
    Learner,
    LearnerGroup,
    LossFunction,
    LossInput,
    LossOutput,
)
from sapwood.core.sampling import DEFAULT_ADAPTER
from sapwood.data.tasks import TaskSet
from sapwood.pbt.selection import EpisodeScores
from sapwood.runs.evaluations import Evaluation
from sapwood.training.algorithms.user_code import loss_function
from sapwood.training.evaluation import merge_sets
from sapwood.training.inputs import RunInputs
from sapwood.training.metrics import weighted_means
from sapwood.training.population import Member
from sapwood.training.rows import RowEncoder

_EVAL_BATCH_ROWS = 64
_EVAL_METRICS = ("loss", "accuracy", "margin")
_ROW_WEIGHT = "row_weight"
_COLUMNS_KEY = "algorithm.compute_columns"


class SupervisedBatch:
    """Encoded rows that every member of a population trains or is measured on."""

    def __init__(self, rows: Sequence[EncodedRow], reference: Learner | None) -> None:
        self.rows = rows
        self.trained_tokens = sum(len(row.trace.sampled) for row in rows)
        self._reference = reference
        self._reference_logprobs: dict[tuple[Trace, ...], list[list[float]]] = {}

    async def examples(self, algorithm: SupervisedAlgorithm, learner: Learner) -> list[Example]:
        """Make the rows into examples, with the columns that the algorithm's loss reads."""
        columns = await algorithm.compute_columns(self.rows, learner.score, self._score_reference)
        if not isinstance(columns, Sequence) or len(columns) != len(self.rows):
            problem = f"it must return a dictionary for each of {len(self.rows)} rows, not {columns!r:.200}."
            raise InputError(problem, _COLUMNS_KEY)
        return list(map(self._example, self.rows, columns))

    async def forward_backward(self, algorithm: SupervisedAlgorithm, learner: Learner) -> Accumulated:
        """Add the gradient of the algorithm's loss on these rows."""
        return await learner.accumulate(await self.examples(algorithm, learner), supervised_loss(algorithm))

    async def measure(self, algorithm: SupervisedAlgorithm, learner: Learner) -> Accumulated:
        """Compute the algorithm's loss on these rows, without gradients."""
        return await learner.measure(await self.examples(algorithm, learner), supervised_loss(algorithm))

    def _example(self, row: EncodedRow, columns: Columns) -> Example:
        length = len(row.trace.sampled)
        row_weight = self.trained_tokens / len(self.rows) / length
        per_token = {}
        for name, value in {**columns, _ROW_WEIGHT: row_weight}.items():
            per_token[name] = [value] * length if isinstance(value, int | float) else value
            if len(per_token[name]) != length:
                wanted = f"one number, or one for each of the row's {length} trained tokens"
                raise InputError(f'"{name}" must be {wanted}.', _COLUMNS_KEY)
        return Example(row.trace, weight=1 / self.trained_tokens, columns=per_token)

    async def _score_reference(self, traces: Sequence[Trace]) -> list[list[float]]:
        """Compute the reference model's log-probs, once for all the members that share it."""
        if self._reference is None:
            raise InputError("it uses the reference, so needs_reference must be true.", _COLUMNS_KEY)
        key = tuple(traces)
        if key not in self._reference_logprobs:
            self._reference_logprobs[key] = await self._reference.score(traces)
        return self._reference_logprobs[key]


def supervised_loss(algorithm: SupervisedAlgorithm) -> LossFunction:
    """Return the algorithm's loss, weighted so that its mean over tokens is the mean that it asks for."""
    loss = loss_function(algorithm, "compute_loss")
    return partial(_weighted_by_row, loss) if algorithm.mean_over == "rows" else loss


def _weighted_by_row(loss: LossFunction, batch: LossInput) -> LossOutput:
    output, weights = loss(batch), batch.columns[_ROW_WEIGHT]
    metrics = {key: value * weights for key, value in output.metrics.items()}
    return LossOutput(output.losses * weights, metrics)


class SupervisedData:
    """A supervised run's training and held-out rows."""

    def __init__(self, inputs: RunInputs, encoder: RowEncoder, learner_group: LearnerGroup) -> None:
        self.tasks, self._held_out, self._skipped = inputs.tasks, inputs.held_out, inputs.skipped
        self._manifest, self._encoder, self._learner_group = inputs.manifest, encoder, learner_group
        # Members are compared on the run's own loss, whatever their hyperparameters make of theirs.
        self._held_out_algorithm = inputs.manifest.supervised.for_evaluation()

    async def batch(self, split: Split, indices: Sequence[int]) -> SupervisedBatch:
        """Encode the rows at these indices. Those that `algorithm.skip_long_rows` leaves out are missing."""
        return await self._batch_of(self.tasks[split], indices)

    async def _batch_of(self, tasks: TaskSet, indices: Sequence[int]) -> SupervisedBatch:
        rows = await asyncio.to_thread(list, self._encoder.encode(tasks, indices))
        reference = self._learner_group.reference(DEFAULT_ADAPTER) if self._manifest.needs_reference else None
        return SupervisedBatch(rows, reference)

    async def score_members(
        self, members: Sequence[Member], step: int, seed: int, count: int
    ) -> list[EpisodeScores]:
        """Score each member of a population on the same `count` held-out rows, by minus each row's loss."""
        scores: list[list[float]] = [[] for _ in members]
        for index in self.tasks["eval"].sample_indices(seed, 0, min(count, len(self.tasks["eval"]))):
            batch = await self.batch("eval", [index])
            if not batch.rows:
                continue
            for member_scores, member in zip(scores, members, strict=True):
                learner = member.learner_group.learners[DEFAULT_ADAPTER]
                member_scores.append(-(await batch.measure(self._held_out_algorithm, learner)).loss)
        return [*scores]

    async def evaluate(self, learner_group: LearnerGroup | None = None) -> Evaluation:
        """Measure each held-out set's loss, as a mean over all its tokens or over all its rows."""
        learner = (learner_group or self._learner_group).learners[DEFAULT_ADAPTER]
        evaluations = {name: await self._measure(tasks, learner) for name, tasks in self._held_out.items()}
        return merge_sets(evaluations, self._skipped)

    async def _measure(self, tasks: TaskSet, learner: Learner) -> Evaluation:
        algorithm = self._held_out_algorithm
        indices, rows, parts = range(len(tasks)), 0, []
        for start in indices[::_EVAL_BATCH_ROWS]:
            batch = await self._batch_of(tasks, indices[start : start + _EVAL_BATCH_ROWS])
            if batch.rows:
                result = await batch.measure(algorithm, learner)
                size = len(batch.rows) if algorithm.mean_over == "rows" else batch.trained_tokens
                parts.append(({**result.metrics, "loss": result.loss}, size))
                rows += len(batch.rows)
        means = {key: mean for key, mean in weighted_means(parts).items() if key in _EVAL_METRICS}
        return Evaluation.model_validate({"rows": rows, **means})
