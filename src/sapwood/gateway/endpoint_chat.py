"""Chat on another OpenAI-compatible endpoint, so that any hosted model can be evaluated."""

import asyncio
import math
import re
from collections import Counter
from collections.abc import AsyncGenerator, Iterator, Mapping
from dataclasses import replace
from urllib.parse import unquote

import openai

from sapwood.config.model import ImageSettings
from sapwood.core.episode_clock import EpisodeClock
from sapwood.core.episodes import Call, Trace
from sapwood.core.errors import HttpError, InvalidRequestError, Retry, RunError, ServerBusyError, SetupError
from sapwood.core.messages import map_image_urls
from sapwood.core.seeds import derive_seed
from sapwood.data.images.decoding import UNREACHABLE
from sapwood.gateway.apis.handler import to_json
from sapwood.gateway.apis.parameters import Json
from sapwood.gateway.endpoint_format import EndpointResponse, EndpointUsage, request_body
from sapwood.gateway.protocol import (
    ChatRequest,
    StreamDelta,
    StreamEnd,
    StreamEvent,
    StreamStart,
    echo_unsupported,
)
from sapwood.gateway.settings import ChatSettings
from sapwood.gateway.templates.images import ImageLoader, load_images_async

ROLE_PLACEHOLDER = "{role}"
_CHARACTERS_PER_TOKEN = 4
_OVERFLOW = re.compile(r"maximum context length|context (size|window|length)|prompt is too long", re.I)
_FIXES = {
    401: "does not accept the API key",
    402: "wants payment for the API key",
    403: "does not allow the API key to use the model {model!r}",
    404: "has no model {model!r}, or is not an OpenAI-compatible URL (most end in /v1)",
}


class EndpointChat:
    """A `ChatSession` that forwards an episode's calls to an endpoint. It records no tokens to train on."""

    def __init__(
        self,
        client: openai.AsyncOpenAI,
        model: str,
        settings: ChatSettings,
        *,
        timeout: float = math.inf,
        image_loader: ImageLoader | None = None,
    ) -> None:
        """A call that has no answer after `timeout` seconds counts as the endpoint's failure."""
        self._timeout, self._image_loader = timeout, image_loader or ImageLoader(ImageSettings())
        self.settings = settings
        self.calls: list[Call] = []
        self.clock = EpisodeClock()
        self.infra_error: Retry | None = None
        self.busy_error: ServerBusyError | None = None
        self.generation_intervals: list[tuple[float, float]] = []
        self._client, self._model = client, model
        public_url = client.base_url.copy_with(userinfo=b"", query=None)
        self._endpoint_name = f"The endpoint {public_url}".rstrip("/")
        self._turns = 0
        self._request_counts: Counter[int] = Counter()

    def traces(self) -> Mapping[str, Trace]:
        return {}

    async def count_tokens(self, request: ChatRequest) -> int:
        """Estimate the prompt's tokens, without its images. OpenAI's API has no way to count them."""
        request = replace(request, messages=map_image_urls(request.messages, lambda _: ""))
        return len(to_json(request_body(request))) // _CHARACTERS_PER_TOKEN

    def override_warnings(self, request: ChatRequest) -> Iterator[str]:
        return self.settings.override_warnings(request)

    async def stream(self, request: ChatRequest) -> AsyncGenerator[StreamEvent, None]:
        self.settings.check_role(request.role)
        if request.echo:
            raise echo_unsupported()
        try:
            messages = await load_images_async(self._image_loader.load_messages, request.messages)
        except InvalidRequestError as error:
            if error.code == UNREACHABLE:
                self.infra_error = SetupError(error)
            raise
        request = replace(request, messages=messages)
        self.settings.check_turns(self._turns)
        self._turns += 1
        try:
            completion = await self._post(request)
            choices = sorted(completion.choices, key=lambda choice: choice.index)
            logprobs = [
                choice.logprobs.to_logprobs(request.logprobs or 0) if choice.logprobs else ()
                for choice in choices
            ]
        except TimeoutError:
            raise self._endpoint_failed(f"had not answered a call after {self._timeout:g} s.") from None
        except openai.APIStatusError as error:
            self._turns -= 1
            raise self._translate_error(error) from None
        except openai.APIError as error:
            raise self._endpoint_failed(f"cannot be reached: {str(error.__cause__ or '') or error}") from None
        except ValueError:
            raise self._endpoint_failed(
                "answered with something other than a completion.", SetupError
            ) from None
        if _was_aborted(completion):
            raise self._endpoint_failed("gave up in the middle of a reply.")
        if len(choices) != (count := request.n * (len(request.prompts) or 1)):
            problem = f"{self._endpoint_name} gave {len(choices)} choices, not {count}."
            raise InvalidRequestError(problem, "unsupported_parameter", "n")
        usage = completion.usage or EndpointUsage()
        calls = [
            choice.to_call(request, usage.share(index, count, request.n))
            for index, choice in enumerate(choices)
        ]
        yield StreamStart(usage.prompt_tokens)
        for index, call in enumerate(calls):
            yield StreamDelta(index, call.reasoning, call.reply, logprobs[index])
        self.calls += calls
        yield StreamEnd(tuple(calls), tuple(choice.stop_string() for choice in choices))

    async def _post(self, request: ChatRequest) -> EndpointResponse:
        """Send the request to the endpoint, unless an earlier attempt at the episode has its response."""
        settings, is_chat = self.settings, not request.prompts
        # OpenAI's reasoning models refuse the old name, and some other servers ignore the new one.
        is_openai = self._client.base_url.host.endswith(("api.openai.com", ".openai.azure.com"))
        limit = "max_completion_tokens" if is_chat and is_openai else "max_tokens"
        body: Json = {"model": self._model, **request_body(request), "temperature": settings.temperature}
        # Without a limit a chat's reply runs to its end, but a plain completion's to 16 tokens.
        if settings.max_tokens or request.max_tokens or not is_chat:
            body[limit] = settings.max_reply_tokens(request)
        if stop := [*settings.stop, *request.stop]:
            body["stop"] = stop
        path = "/chat/completions" if is_chat else "/completions"
        if ROLE_PLACEHOLDER in (base := unquote(str(self._client.base_url))):
            path = base.replace(ROLE_PLACEHOLDER, request.role).rstrip("/") + path
        request_hash = derive_seed(path, repr(body))
        self._request_counts[request_hash] += 1
        call = derive_seed(request_hash, self._request_counts[request_hash])
        completion: EndpointResponse | None = settings.response_cache.get(call)
        if completion is None:
            with self.clock.paused():
                async with asyncio.timeout(self._timeout):
                    answer = await self._client.post(path, cast_to=bytes, body=body)
            completion = EndpointResponse.model_validate_json(answer)
            if not (settings.serving or _was_aborted(completion)):
                settings.response_cache[call] = completion
        return completion

    def _translate_error(self, error: openai.APIStatusError) -> Exception:
        """Convert the endpoint's error to one that blames the run's settings, the endpoint or the request."""
        status = {"model_not_found": 404, "insufficient_quota": 402}.get(str(error.code), error.status_code)
        if status in _FIXES:  # the endpoint's own words are left out, as they may quote the key
            return RunError(f"{self._endpoint_name} {_FIXES[status].format(model=self._model)}.")
        detail = error.body.get("message") if isinstance(error.body, dict) else None
        message = str(detail or error.message).replace(self._client.api_key, "<key>")[:1000]
        if status not in (400, 413, 422):
            return self._endpoint_failed(f"answered with status {status}: {message!r}")
        code = "context_length_exceeded" if _OVERFLOW.search(message) else error.code
        return InvalidRequestError(message, code, error.param)

    def _endpoint_failed(self, reason: str, kind: type[Retry] = Retry) -> InvalidRequestError:
        """Record that the endpoint failed, and return the error for the agent."""
        self.infra_error = kind(f"{self._endpoint_name} {reason}")
        return HttpError(502, str(self.infra_error))


def _was_aborted(completion: EndpointResponse) -> bool:
    return any(choice.finish_reason in ("error", "abort") for choice in completion.choices)
