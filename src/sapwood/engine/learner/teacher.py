"""The model that is distilled: finding whether it reads the student's tokens, and loading it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from sapwood.config.model import ModelSettings
from sapwood.core.errors import InputError
from sapwood.engine.learner.learner import BuiltinLearner
from sapwood.engine.model.backbone import Backbone
from sapwood.engine.model.files import ModelFiles, open_model
from sapwood.engine.model.value_heads import warn_if_value_heads_unused

_KEY = "algorithm.teacher"


def has_student_tokens(teacher: Any, student: Any) -> bool:
    """Tell whether a teacher's tokenizer has each token of the student's, under the same id."""
    return bool(student.get_vocab().items() <= teacher.get_vocab().items())


def open_teacher(settings: ModelSettings, student: ModelFiles) -> ModelFiles:
    """Open a distillation teacher's files, without its weights.

    One that reads the student's tokens gets the student's template, and any other keeps its own.
    """
    try:
        files = open_model(settings)
    except InputError as error:
        raise InputError(error.problems[0].message, _KEY) from None
    if not has_student_tokens(files.tokenizer, student.tokenizer):
        student.template.refuse_images("a teacher with another tokenizer reads only text.")
        return files
    if files.context < student.context:
        fix = f"Set model.context to {files.context} or less."
        raise InputError(f"{settings.name} reads fewer tokens than the student may write. {fix}", _KEY)
    if student.processor and not (files.processor and files.processor.has_same_tokens(student.processor)):
        fix = "Choose a teacher from the student's family."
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
