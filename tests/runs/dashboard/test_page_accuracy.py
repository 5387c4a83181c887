"""The page says no more than was measured, under the right name, of runs that are live, killed or damaged."""

import asyncio
import queue
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import pytest
from support.browsers import BLUE, card, expect, ink
from support.buckets import Store, s3_server
from support.run_folders import (
    begin,
    log_evaluation,
    log_groups,
    log_steps,
    make_rollout,
    rollout_with_tool_and_image,
    serve_dashboard,
)

from sapwood.api import dashboard
from sapwood.core.episodes import Failure
from sapwood.runs import status
from sapwood.runs.episodes import transcript
from sapwood.runs.files import json_lines
from sapwood.runs.s3 import cache

pytestmark = pytest.mark.outside
LONG = "ticket-triage-smollm2-135m-grpo-with-a-judge-lr-1e-4-seed-"
# Keeps the words that are drawn on charts, which are otherwise only pixels.
DRAWN = """window.drawn = new Set();
const { fillText } = CanvasRenderingContext2D.prototype;
CanvasRenderingContext2D.prototype.fillText = function (text, ...rest) {
  drawn.add(text);
  fillText.call(this, text, ...rest);
};"""
CLIPPED = """all => all.filter(it => it.scrollWidth > it.clientWidth + 1 && it.clientWidth
  || it.getBoundingClientRect().right > innerWidth).map(it => it.textContent)"""
TRAINER = """
import pathlib, sys
from sapwood.runs.folder import lock_run_folder
with lock_run_folder(pathlib.Path(sys.argv[1]), resume=True, overwrite=False):
    print(flush=True)
    input()
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    log_evaluation(demo := begin(root / "demo"), 0.125)
    log_steps(demo, [step / 16 for step in range(16)])
    log_evaluation(demo, 0.875)
    demo.update(status="completed")
    for step in (1, 5, 6, 16):
        log_groups(
            demo, step, *([make_rollout(f"ok {step} {task}", task=task, reward=1.0)] for task in range(100))
        )
    outcomes = [
        {"reward": 1.0},
        {"reward": 0.5},
        {"failure": Failure("policy", "agent", "broke")},
        {"failure": Failure("unscored", "reward", "no verdict")},
    ]
    log_groups(demo, 2, [make_rollout("hi", member=index, **each) for index, each in enumerate(outcomes)])
    return root


@pytest.fixture(scope="module")
def url(runs):
    with serve_dashboard(runs) as url:
        yield url


def tile(page, name):
    return page.locator(".tiles .card").filter(has=page.get_by_text(name, exact=True)).locator("dd")


def result_row(page, name):
    return page.locator(".results tr").filter(has=page.get_by_text(name, exact=True)).locator("td")


def test_a_figure_carries_its_own_step_and_no_line_joins_evaluations(page, url):
    page.goto(f"{url}/#run=demo")
    expect(tile(page, "Held-out reward").locator(".figure")).to_have_text(
        ["0.125step 0, before training 95%: -0.875 to 1.13", "0.875step 16 95%: -0.125 to 1.88"]
    )
    for key in ("End", "ArrowLeft"):
        page.get_by_label("Chart of Reward").press(key)
    expect(card(page, "Reward").locator("small")).to_have_text("step 15")
    expect(card(page, "Reward").locator("li").last).to_have_text("held out0.125 (-0.875 to 1.13) at step 0")
    assert ink(page, "Reward", BLUE) and not ink(page, "Reward", BLUE, margin=100)


def test_a_live_runs_baseline_is_no_headline_and_its_last_episodes_are_offered(page, url, runs):
    log_evaluation(folder := begin(runs / "ending"), 0.125)
    log_steps(folder, [0.5, 0.75])
    log_groups(folder, 2, [make_rollout("hi", reward=1.0)])
    page.clock.install()
    page.goto(f"{url}/#run=ending")
    expect(tile(page, "Held-out reward")).to_contain_text("step 0, before training")
    expect(tile(page, "Held-out reward").locator("b")).to_have_css("font-weight", "400")
    page.keyboard.press("2")
    expect(page.locator(".list .step")).to_have_text(["Step 2"])
    folder.log_episodes("eval", 2, [transcript(make_rollout("ok", reward=1.0))])
    folder.update(status="completed")
    page.clock.fast_forward(2000)
    page.get_by_role("button", name="Show newer episodes").click()
    expect(page.locator(".list .step")).to_have_text(["Step 2, held out", "Step 2"])
    expect(page.locator(".newer")).to_be_hidden()


def test_a_population_is_charged_for_comparing_its_members_and_axes_are_named(page, url, runs):
    plain, population = begin(runs / "plain"), begin(runs / "population")
    for done, compared in ((30_000, 6_010), (60_000, 60_000)):
        log_steps(plain, [1], env_steps=done)
        log_steps(population, [2], env_steps=done, leader=0, comparison_steps=compared)
    page.add_init_script(DRAWN)
    page.goto(f"{url}/#run=plain&with=population")
    expect(result_row(page, "Environment steps")).to_have_text(
        ["60,000", "126,01060,000 training + 66,010 comparing members"]
    )
    expect(card(page, "Reward").locator("small")).to_have_text("126,010 env steps")
    assert "env steps, comparisons included" in page.evaluate("[...drawn]")

    members = {f"members/{member}/episodes": 8 for member in range(2)}
    log_steps(adapters := begin(runs / "adapters"), [1], leader=0, episodes=8, **members)
    common = {"generation": 0, "done": 1, "score": 1, "episodes": 5, "parent": None, "settings": {}}
    lineage = [{**common, "member": member, "is_leader": not member} for member in range(2)]
    (adapters.path / "population.jsonl").write_text(json_lines(lineage))
    page.goto(f"{url}/#run=adapters")
    expect(tile(page, "Episodes")).to_have_text("2616 training + 10 comparing members")
    expect(card(page, "Reward").locator("small")).to_have_text("step 1")
    assert "step" in page.evaluate("[...drawn]")


def test_filters_and_the_list_agree_or_the_field_says_what_is_wrong(page, url):
    page.goto(f"{url}/#run=demo&view=episodes&steps=2")
    steps, search, listed = (
        page.get_by_label("Steps"),
        page.get_by_role("searchbox"),
        page.locator(".list button"),
    )
    steps.fill("5,6")
    search.fill("ok 5 7")
    expect(page.locator(".mistake")).to_contain_text("such as 5 or 5-20")
    expect(steps).to_have_attribute("aria-invalid", "true")
    expect(listed).to_have_count(0)
    steps.fill("5-6")
    expect(page.locator(".list .note")).to_have_text("11 episodes")
    page.locator(".detail h2 a").click()
    expect(search).to_have_value("")
    search.focus()
    page.go_back()
    expect(search).to_have_value("ok 5 7")
    expect(listed).to_have_count(11)
    wrong = {"steps=9-3": "lower", "task=1.5": "Task", "lowest=2&highest=1": "below", "kind=x": "no kind"}
    for address, words in wrong.items():
        page.goto(f"{url}/#run=demo&view=episodes&{address}")
        expect(page.locator(".mistake")).to_contain_text(words)
        expect(listed).to_have_count(0)


def test_wrong_answers_are_listed_apart_from_crashes(page, url):
    page.goto(f"{url}/#run=demo&view=episodes&steps=2")
    for kind, words in (
        ("Wrong answer", "0.5"),
        ("Crashed", "broke"),
        ("Left unscored", "no verdict"),
    ):
        page.get_by_label("Kind").select_option(label=kind)
        expect(page.locator(".list button")).to_have_count(1)
        expect(page.locator(".list button")).to_contain_text(words)


@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("metrics.jsonl", "{oops"),
        ("evals.jsonl", '{"step": 1, "interval": 5}'),
        ("population.jsonl", '{"generation": "x"}'),
        ("manifest.yaml", "{: ["),
        ("result.json", "{oops"),
    ],
)
def test_what_can_be_read_of_a_damaged_run_is_shown_under_its_name(page, url, runs, file, line):
    log_steps(folder := begin(runs / (name := f"damaged-{file}")), [0.25, 0.5])
    log_evaluation(folder, 0.625)
    (damaged := folder.path / file).touch()
    damaged.write_text(f"{line}\n{damaged.read_text()}")
    page.goto(f"{url}/#run=demo")
    expect(tile(page, "Steps")).to_have_text("16")
    page.locator("#runs a", has_text=name).click()
    expect(page.locator("h1")).to_have_text(name)
    expect(page.locator(".unreadable p")).to_contain_text(file)
    expect(tile(page, "Held-out reward")).to_contain_text("0.625")
    page.get_by_label("Compare demo").click()
    expect(result_row(page, "Steps")).to_have_text(["2", "16"])


def test_a_linked_episode_is_selected_and_in_view_and_the_keys_go_on_from_it(page, url):
    page.goto(f"{url}/#run=demo&view=episodes&episode=0.train.5.0")
    chosen = page.locator(".list [aria-current]")
    expect(chosen).to_contain_text("ok 5 0")
    expect(page.locator(".list .step")).to_have_text(["Step 6", "Step 5"])
    expect(chosen).to_be_in_viewport(ratio=1)
    for key, words in (("j", "ok 5 1"), ("k", "ok 5 0"), ("k", "ok 6 99")):
        page.keyboard.press(key)
        expect(chosen).to_contain_text(words)
    page.goto(f"{url}/#run=demo&view=episodes&episode=0.train.1.70")
    expect(chosen).to_contain_text("ok 1 70")
    expect(chosen).to_be_in_viewport(ratio=1)


def test_runs_whose_long_names_differ_at_the_end_are_readable_side_by_side(page, url, runs):
    for seed in "123":
        shutil.copytree(runs / "demo", runs / f"{LONG}{seed}", ignore=shutil.ignore_patterns("episodes"))
    page.goto(f"{url}/#run={LONG}1&with={LONG}2&with={LONG}3")
    expect(page.locator(".results thead th")).to_have_text(["Figure", f"{LONG}1", f"{LONG}2", f"{LONG}3"])
    expect(card(page, "Reward").locator("li").last).to_be_in_viewport()
    assert page.locator("#runs b, .table, .table th, .legend, h1, h2").evaluate_all(CLIPPED) == []


def test_a_click_on_a_charts_first_or_last_point_opens_that_step(page, url):
    for share, beyond, step in ((0, -3, 0), (1, 3, 16), (0.5, 0, 8)):
        page.goto(f"{url}/#run=demo")
        box = card(page, "Reward").locator(".u-over").bounding_box()
        x, y = box["x"] + share * box["width"] + beyond, box["y"] + 40
        page.mouse.move(x, y)
        page.mouse.down()
        page.mouse.move(x + 1, y + 1)  # no hand is still
        page.mouse.up()
        expect(page.get_by_label("Steps")).to_have_value(str(step))


def test_a_killed_run_turns_to_stopped_and_says_how_to_resume(page, url, runs):
    log_steps(folder := begin(runs / "killed"), [0.5])
    page.clock.install()
    command = [sys.executable, "-c", TRAINER, folder.path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        page.goto(f"{url}/#run=killed")
        expect(page.locator("#heading .badge")).to_have_text("running")
        expect(tile(page, "Steps")).to_have_text("1")
        trainer.kill()
    page.clock.fast_forward(2000)
    expect(page.locator("#heading .badge")).to_have_text("stopped")
    expect(page.locator(".finding").first).to_contain_text(f"sapwood train {folder.path} --resume")


@contextmanager
def dashboard_in_thread(location):
    urls, loop = queue.Queue(), asyncio.new_event_loop()
    serving = loop.create_task(dashboard.serve([location], "127.0.0.1", 0, None, urls.put))

    def serve():
        with suppress(asyncio.CancelledError):
            loop.run_until_complete(serving)

    (thread := threading.Thread(target=serve)).start()
    try:
        yield urls.get(timeout=60)
    finally:
        loop.call_soon_threadsafe(serving.cancel)
        thread.join()
        loop.close()


def test_a_run_on_s3_is_followed_from_another_machine_until_its_lease_runs_out(page, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "UPLOAD_INTERVAL", 0.3)
    monkeypatch.setattr(dashboard, "_FETCH_SECONDS", 0.3)
    with s3_server() as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "trainer"))
        with cache.writable_folder((store := Store(endpoint)).url, resume=False, overwrite=False) as path:
            log_steps(folder := begin(path), [0.25])
            monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "viewer"))
            while "result.json" not in store.names():
                page.wait_for_timeout(100)
            with dashboard_in_thread(store.url) as url:
                page.goto(url)
                expect(page.locator("#heading .badge")).to_have_text("running")
                log_steps(folder, [0.5])
                log_groups(folder, 2, [rollout_with_tool_and_image(0, "far away")])
                expect(tile(page, "Steps")).to_have_text("2")
                page.get_by_role("link", name="Episodes").click()
                expect(page.locator(".detail img")).to_have_js_property("naturalWidth", 12)
                monkeypatch.setattr(status, "EXPIRY", -60)
                expect(page.locator("#heading")).to_contain_text(f"sapwood train {store.url} --resume")
                page.close()
