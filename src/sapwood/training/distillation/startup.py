"""Opening a teacher that is behind an endpoint or has another tokenizer, before any weights load."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from sapwood.config.manifest import Manifest
from sapwood.config.model import ModelSettings
from sapwood.config.teacher import TeacherEndpointSettings
from sapwood.core.errors import InputError, InvalidRequestError, Retry, RunError
from sapwood.core.text_files import read_text
from sapwood.gateway.templates.chat_template import ChatTemplate
from sapwood.gateway.templates.export import without_preamble
from sapwood.runs.results import is_run
from sapwood.training.distillation.scoring import Teacher
from sapwood.training.distillation.translation import Translator
from sapwood.training.teacher import TEACHER_KEY, find_teacher

if TYPE_CHECKING:
    from sapwood.engine.model.files import ModelFiles

log = logging.getLogger(__name__)
_TIMEOUT_SECONDS = 300
_ENDPOINT_CONTEXT = 1 << 20
"""An endpoint has its own limit, and refuses what is longer."""


@asynccontextmanager
async def connect_teacher(
    manifest: Manifest, local: ModelSettings | None, student: "ModelFiles", patience: float
) -> AsyncIterator[Teacher | None]:
    """Open the manifest's teacher, or the `local` one. Yield None if that reads the student's own tokens."""
    from sapwood.engine.learner.teacher import has_student_tokens, open_teacher

    if local:
        files = await asyncio.to_thread(open_teacher, local, student)
        is_plain = files.template is student.template
        yield None if is_plain else Teacher(None, _translator(student, files.template, files.context))
        return
    from sapwood.core.openai_clients import async_endpoint_client
    from sapwood.training.distillation.endpoint import EndpointScorer

    settings = manifest.algorithm.teacher_endpoint
    assert settings
    template = await asyncio.to_thread(_open_template, settings, manifest.model)
    student.template.refuse_images("a teacher behind an endpoint is sent only text.")
    async with async_endpoint_client(
        settings.base_url,
        settings.api_key_env,
        f"{TEACHER_KEY}.api_key_env",
        max_retries=0,
        timeout=_TIMEOUT_SECONDS,
    ) as client:
        endpoint = EndpointScorer(client, settings, template.vocabulary, patience)
        try:
            await endpoint.connect()
        except Retry as error:
            raise RunError(f"{TEACHER_KEY}.base_url: {error}.") from None
        has_own_template = settings.chat_template or settings.chat_template_kwargs
        has_same_tokens = has_student_tokens(template.vocabulary.tokenizer, student.tokenizer)
        is_plain = endpoint.takes_ids and has_same_tokens and not has_own_template
        yield Teacher(endpoint, None if is_plain else _translator(student, template, _ENDPOINT_CONTEXT))


async def check_teacher(manifest: Manifest, local: ModelSettings | None, student: "ModelFiles") -> None:
    """Raise InputError for a teacher that cannot work. An outage is only a warning, as a run waits it out."""
    try:
        async with connect_teacher(manifest, local, student, patience=0):
            pass
    except RunError as error:
        log.warning("%s A run waits for it.", error)


def _translator(student: "ModelFiles", teacher: ChatTemplate, context: int) -> Translator:
    try:
        translator = Translator(student.template, teacher, context)
    except InvalidRequestError as error:
        raise InputError(str(error), TEACHER_KEY) from None
    log.info("The teacher reads each episode in its own chat template and tokens.")
    return translator


def _open_template(settings: TeacherEndpointSettings, student: ModelSettings) -> ChatTemplate:
    """Load an endpoint's tokenizer and chat template. Nothing else of its model is needed."""
    from transformers import AutoTokenizer

    name = settings.tokenizer or settings.name
    model = find_teacher(str(Path(name).absolute()), student) if is_run(name) else ModelSettings(name=name)
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            model.name, revision=model.revision, trust_remote_code=False
        )
    except (OSError, ValueError, TypeError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        fix = "Name the teacher's model on Hugging Face, or a folder with its tokenizer's files."
        problem = f'cannot load the tokenizer of "{name}": {reason:.200}. {fix}'
        raise InputError(problem, f"{TEACHER_KEY}.tokenizer") from None
    key = f"{TEACHER_KEY}.chat_template"
    if file := settings.chat_template or model.chat_template:
        tokenizer.chat_template = read_text(Path(file), 1, key)
    if not tokenizer.chat_template:
        raise InputError(f"{name} has no chat template. Name a Jinja file.", key)
    tokenizer.chat_template, variables = without_preamble(tokenizer.chat_template)
    variables |= model.chat_template_kwargs | settings.chat_template_kwargs
    try:
        return ChatTemplate(tokenizer, variables=variables)
    except InvalidRequestError as error:
        raise InputError(str(error), key) from None
