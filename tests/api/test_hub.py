"""`export --push` with the real huggingface_hub, against a stand-in for the routes that its source calls."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import ModelCard, constants
from support.outside_runtimes import family_tokenizer, real_template, save_family_model
from typer.testing import CliRunner

import sapwood
from sapwood.cli.app import app

TOKEN, NAME = "hf_secret", "team/triage"


class Hub(BaseHTTPRequestHandler):
    """One repository, whose weights go through Git LFS."""

    def answer(self):
        hub, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path.startswith("/storage/"):
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid credentials in Authorization header"}
        if path in ("/api/whoami-v2", "/api/validate-yaml"):
            return 200, {}
        if path == "/api/repos/create":
            asked, is_new = json.loads(body), hub.visibility is None
            hub.visibility = hub.visibility or asked["visibility"]
            return 200 if is_new else 409, {"url": f"{hub.url}/{asked['organization']}/{asked['name']}"}
        if hub.visibility is None:
            return 404, {"error": "Repository not found"}
        if path == f"/api/models/{NAME}":
            siblings = [{"rfilename": name} for name in (".gitattributes", *hub.files)]
            return 200, {"id": NAME, "private": hub.visibility == "private", "siblings": siblings}
        if path == f"/api/models/{NAME}/preupload/main":
            modes = {
                file["path"]: "lfs" if file["path"].endswith(".safetensors") else "regular"
                for file in json.loads(body)["files"]
            }
            return 200, {
                "files": [
                    {"path": name, "uploadMode": mode, "shouldIgnore": False} for name, mode in modes.items()
                ]
            }
        if path == f"/{NAME}.git/info/lfs/objects/batch":
            actions = {"upload": {"href": f"{hub.url}/storage/blob"}}
            return 200, {"objects": [{**each, "actions": actions} for each in json.loads(body)["objects"]]}
        assert path == f"/api/models/{NAME}/commit/main"
        if hub.is_full:
            return 403, {"error": "Private repository storage limit reached"}
        for file in (json.loads(line)["value"] for line in body.splitlines()[1:]):
            hub.files[file["path"]] = (
                hub.blobs[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
            )
        return 200, {"commitUrl": f"{hub.url}/{NAME}/commit/1", "commitOid": "1"}

    def respond(self):
        status, value = self.answer()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    do_GET = do_POST = do_PUT = respond

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.visibility = f"http://127.0.0.1:{server.server_port}", None
        server.files, server.blobs, server.is_full = {}, {}, False
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    rows, out = [{"prompt": "hi", "completion": "ok"}], tmp_path_factory.mktemp("hub") / "run"
    return sapwood.train(model=model, algorithm="sft", tasks=rows, train={"steps": 1}, out=out, quiet=True)


def push(run, folder, *flags, name=NAME):
    return CliRunner().invoke(app, ["export", str(run.path), str(folder), "--push", name, *flags])


@pytest.mark.parametrize(("flags", "visibility"), [([], "private"), (["--public", "--merge"], "public")])
def test_a_push_uploads_the_whole_export_and_is_private_by_default(
    flags, visibility, hub, run, tmp_path, caplog
):
    done = push(run, tmp_path / "out", "--json", *flags)
    assert json.loads(done.stdout)["url"] == f"{hub.url}/{NAME}"
    assert hub.visibility == visibility and hub.blobs
    assert hub.files == {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    assert f'from_pretrained("{NAME}")' in ModelCard(hub.files["README.md"].decode()).text
    has_path = any(str(run.path.parent.parent).encode() in data for data in hub.files.values())
    assert has_path == ("by the path" in caplog.text) == (visibility == "private")


@pytest.mark.outside
def test_a_push_names_the_tools_that_its_modelfile_has(hub, tmp_path, caplog):
    save_family_model(tmp_path / "base", family_tokenizer("qwen2", real_template("qwen2_5")))
    tools = [{"type": "function", "function": {"name": "refund", "description": "For Acme only."}}]

    def agent(task, llm):
        llm.openai().chat.completions.create(
            model=llm.model, messages=[{"role": "user", "content": "hi"}], tools=tools
        )

    run = sapwood.train(
        model=tmp_path / "base",
        algorithm="sft",
        tasks={"train": [{"prompt": "hi", "completion": "ok"}], "eval": [{"prompt": "ho"}]},
        agent=agent,
        reward=lambda task, result: 0,
        train={"steps": 1},
        sampling={"max_tokens": 1},
        rollout={"mode": "inline"},
        out=tmp_path / "run",
        quiet=True,
    )
    push(run, tmp_path / "out", "--format", "gguf")
    assert b"For Acme only." in hub.files["Modelfile"] and "the run's tools: refund." in caplog.text
    assert b"refund" not in hub.files["README.md"]


def test_what_would_stop_a_push_is_found_before_anything_is_written(hub, run, tmp_path, monkeypatch):
    def refusal(*flags, **options):
        done = push(run, tmp_path / "out", *flags, **options)
        assert done.exit_code == 2 and not (tmp_path / "out").exists()
        return done.stderr

    assert "OWNER/NAME" in refusal(name="triage") and "a/b/c" in refusal(name="a/b/c")
    assert "--merge" in refusal("--public")  # the adapter has its local base model's path
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    assert "Invalid" in (said := refusal()) and "hf_expired" not in said
    monkeypatch.delenv("HF_TOKEN")
    assert "hf auth login" in refusal() and hub.visibility is None
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.visibility = "public"
    assert "--public" in refusal()
    hub.visibility, hub.files = "private", {"model.gguf": b"older"}
    assert "nothing is overwritten" in refusal()


def test_a_failed_push_keeps_the_export_and_can_be_repeated(hub, run, tmp_path):
    hub.is_full = True
    done = push(run, tmp_path / "out")
    assert done.exit_code == 1 and "storage limit" in done.stderr and f"hf upload {NAME}" in done.stderr
    assert (tmp_path / "out/adapter_model.safetensors").exists()
    hub.is_full = False
    assert push(run, tmp_path / "again").exit_code == 0 and "README.md" in hub.files
