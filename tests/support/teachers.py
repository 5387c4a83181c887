"""Teachers for distillation: a Llama-style tokenizer, and stand-ins for other servers' `echo`."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import transformers

INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content }}{{ eos_token }}"
    "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
)


def llama_style_tokenizer():
    """SentencePiece BPE as Llama 2 has it: BOS, ▁ for a space, and byte fallback for all but ASCII."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("i", "n"), ("▁", "o"), ("▁o", "k")]
    merges += [(first, second) for first in "0123" for second in "0123456789"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    pieces += [*map(chr, range(33, 127)), *map("".join, merges)]
    vocab = {piece: id for id, piece in enumerate(pieces)}
    return transformers.LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True, chat_template=INST)


def made_up_logprob(before, id):
    """A log-prob that tells whether a token was scored at the right place, after the right tokens."""
    return -1 - (sum(before) * 7 + len(before) * 3 + id) % 89 / 10


def echo_response(server, tokenizer, body):
    """Answer a completion as the source or the API reference of `server` says that it does."""
    prompt = body["prompt"]
    if server == "together" and not isinstance(prompt, str):
        return 400, {"error": {"message": "Input validation error"}}
    if server == "sglang" and body["max_tokens"] <= 0:
        return 400, {"object": "error", "message": "max_tokens must be positive"}
    ids = [*(tokenizer.encode(prompt) if isinstance(prompt, str) else prompt), 300]
    tokens = [f"token_id:{id}" if server == "vllm with ids" else tokenizer.decode([id]) for id in ids]
    logprobs = [made_up_logprob(ids[:at], id) if at else None for at, id in enumerate(ids)]
    found = {"tokens": tokens, "token_logprobs": logprobs}
    if server in ("together", "fireworks"):
        found["token_ids"], logprobs[0] = ids, 0.0
    if server == "sglang":
        found["text_offset"] = [-1] * len(ids)
    generated = {key: values[-1:] for key, values in found.items()}
    if server == "together":
        echoed = {key: values[:-1] for key, values in found.items()}
        return 200, {"prompt": [{"logprobs": echoed}], "choices": [{"logprobs": generated}]}
    skips_prompt = not body.get("echo") or (server == "sglang" and not body["logprobs"])
    return 200, {"choices": [{"logprobs": generated if skips_prompt else found}]}


@contextmanager
def json_server(answer):
    """Serve `answer(body) -> (status, response)` on loopback, and give its base URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, response = answer(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(response).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
