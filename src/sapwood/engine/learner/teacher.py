"""The model that is distilled: checking that it reads the student's tokens, and loading it."""

from dataclasses import replace
from pathlib import Path

from sapwood.config.model import ModelSettings
from sapwood.core.errors import InputError
from sapwood.engine.learner.learner import BuiltinLearner
from sapwood.engine.model.backbone import Backbone
from sapwood.engine.model.files import ModelFiles, open_model
from sapwood.engine.model.value_heads import warn_if_value_heads_unused

_KEY = "algorithm.teacher"


def open_teacher(settings: ModelSettings, student: ModelFiles) -> ModelFiles:
    """Open a distillation teacher's files, and check that it reads the student's tokens.

    No weights are loaded.
    """
    try:
        files = open_model(settings)
    except InputError as error:
        raise InputError(error.problems[0].message, _KEY) from None
    student_vocab, teacher_vocab = student.tokenizer.get_vocab(), files.tokenizer.get_vocab()
    differing = [(id, token) for token, id in student_vocab.items() if teacher_vocab.get(token) != id]
    fix = "Choose a teacher from the student's family."
    if differing:
        id, token = min(differing)
        example = f"{token!r} (id {id} here, {teacher_vocab.get(token)} there)"
        cause = f"{len(differing)} tokens differ, such as {example}"
        raise InputError(f"{settings.name} has another tokenizer than the student: {cause}. {fix}", _KEY)
    if files.context < student.context:
        fix = f"Set model.context to {files.context} or less."
        raise InputError(f"{settings.name} reads fewer tokens than the student may write. {fix}", _KEY)
    if student.processor and not (files.processor and files.processor.has_same_tokens(student.processor)):
        student.template.refuse_images(f"the teacher does not make the same tokens of one. {fix}")
    # Grammars must allow the teacher just the tokens that they allowed the student.
    return replace(files, template=student.template)


def teacher_learner(backbone: Backbone, micro_batch_tokens: int) -> BuiltinLearner:
    """Return a learner that only scores, with the teacher's adapter if it has one."""
    settings = backbone.files.settings
    assert backbone.lora_layers and settings.lora
    adapter = backbone.lora_layers.new_adapter(settings.lora, seed=0)
    teacher = BuiltinLearner(backbone, adapter, micro_batch_tokens)
    warn_if_value_heads_unused(Path(settings.adapter or settings.name))
    if settings.adapter:
        teacher.load_weights(Path(settings.adapter))
    return teacher
