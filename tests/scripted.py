"""A sampler that says what it is told to, for testing everything around the model."""

import asyncio
from contextlib import asynccontextmanager

from tiny import make_tokenizer

from sapwood.contracts.sampling import Token
from sapwood.gateway.server import Gateway
from sapwood.trace.template import ChatTemplate

TOKENIZER = make_tokenizer()
TEMPLATE = ChatTemplate(TOKENIZER)
END = TOKENIZER.eos_token_id


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def reply(token_ids, finish="stop_id"):
    last = len(token_ids) - 1
    return [Token(id, -0.5, 0, finish if index == last else None) for index, id in enumerate(token_ids)]


class Echo:
    """Repeats the last message. Given "wait", it never answers; given "break", it raises."""

    context = 200

    def __init__(self):
        self.requests = []
        self.running = 0

    async def stream(self, request):
        self.requests.append(request)
        text = (
            TOKENIZER.decode(request.prompt).split("<|im_end|>")[-2].split("\n", 2)[-1].removeprefix("user\n")
        )
        self.running += 1
        try:
            if text == "break":
                raise RuntimeError("out of order")
            await asyncio.sleep(3600 if text == "wait" else 0.1 if text == "slow" else 0)
            whole = [*ids(text), END]
            for token in reply(
                whole[: request.max_tokens], "stop_id" if len(whole) <= request.max_tokens else "length"
            ):
                yield token
        finally:
            self.running -= 1


@asynccontextmanager
async def serving():
    gateway = Gateway("tiny")
    async with gateway.serving():
        yield gateway


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)
