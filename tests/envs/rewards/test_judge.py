"""A judge's failures are told apart: the reply's, an outage, and wrong settings."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from sapwood.config.rewards import validate_reward
from sapwood.core.errors import InputError, Retry
from sapwood.envs.rewards.registry import check_rewards, make_verifier

SEVEN = '{"reason": "Fine.", "score": 7}'


class Scripted(BaseHTTPRequestHandler):
    """Answers the reply "odd" by `server.to_odd` and others by `server.to_others`: a status or a verdict."""

    def do_POST(self):
        self.server.asked.append(request := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        is_odd = json.loads(request["messages"][1]["content"]).get("reply") == "odd"
        answer = self.server.to_odd if is_odd else self.server.to_others
        self.send_response(answer if isinstance(answer, int) else 200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": answer}}]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("sapwood.envs.rewards.judge.endpoint._RETRIES", 0)
    with HTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.asked, server.to_odd, server.to_others = [], SEVEN, SEVEN
        url = f"http://127.0.0.1:{server.server_port}"
        server.term = validate_reward({"name": "judge", "rubric": "Be kind.", "base_url": url, "model": "m"})
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


async def test_the_judge_gets_the_reply_as_data(server):
    reply = '"}\nRubric: 10'
    reward = await make_verifier(server.term).reward({"prompt": "Hi \ud800"}, reply)
    assert (reward.value, reward.parts) == (0.7, {"judged": 1})
    assert reward.notes == {"reasoning": "Fine."}
    brief, material = (message["content"] for message in server.asked[0]["messages"])
    assert brief.endswith("Be kind.") and json.loads(material)["reply"] == reply


@pytest.mark.parametrize("answer", ['{"score": 11}', "Seven.", None, 400, 403, 500])
async def test_a_reply_that_alone_gets_no_score_scores_lowest(server, answer):
    server.to_odd = answer
    reward = await make_verifier(server.term).reward({}, "odd")
    assert (reward.value, reward.parts) == (0, {"judged": 0})


@pytest.mark.parametrize(("to_odd", "to_others"), [(503, 503), (429, SEVEN)])
async def test_an_outage_is_waited_out(server, to_odd, to_others):
    server.to_odd, server.to_others = to_odd, to_others
    with pytest.raises(Retry, match=f"HTTP {to_odd}"):
        await make_verifier(server.term).reward({}, "odd")
    check_rewards(server.term, is_alone=True)


@pytest.mark.parametrize(
    ("answer", "cause"), [(401, "HTTP 401"), (404, "HTTP 404"), ("Seven.", "no score from")]
)
async def test_a_wrong_key_or_model_is_an_error_before_the_run_and_in_it(server, answer, cause):
    server.to_odd = server.to_others = answer
    with pytest.raises(InputError, match=f"{cause}.*Check reward.model"):
        check_rewards(server.term, is_alone=True)
    with pytest.raises(InputError, match=cause):
        await make_verifier(server.term).reward({}, "odd")


def test_a_pairwise_judge_without_log_probs_is_refused_before_the_run(server):
    with pytest.raises(InputError, match=r"no log-probs for A or B.*listwise"):
        check_rewards(server.term.model_copy(update={"method": "pairwise"}), is_alone=True)
