"""The page's views of runs, in Chromium."""

import re
import shutil

import pytest
from support.browsers import BLUE, GREEN, GREEN_IN_THE_DARK, card, expect, ink, playwright
from support.run_folders import (
    MARKUP,
    begin,
    log_evaluation,
    log_groups,
    log_steps,
    make_rollout,
    resume,
    rollout_with_tool_and_image,
    serve_dashboard,
)

import sapwood
from sapwood.core.episodes import Failure
from sapwood.runs.files import read_rows

pytestmark = pytest.mark.outside


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model):
    root = tmp_path_factory.mktemp("runs")
    log_evaluation(first := begin(root / "first", model, algorithm={"lr": 0.5}), 0.125)
    log_steps(first, [0.25, 0.5, 0.75], lr=0.5)
    log_evaluation(first, 0.875)
    failed = make_rollout("oh", task=1, member=1, failure=Failure("policy", "agent", "ValueError: broke"))
    log_groups(first, 1, [make_rollout("hi 12", "hi 13", task=1, reward=1.0, parts={"tidy": 0.75}), failed])
    log_groups(first, 2, *([make_rollout(f"ok {index}", task=index, reward=0.0)] for index in range(150)))
    log_steps(begin(root / "second", model, algorithm={"lr": 0.25}), [1.0, 0.0], lr=0.25)
    log_steps(marked := begin(root / MARKUP.replace("/", ""), model), [1, 2], **{f"reward/{MARKUP}": 1})
    log_groups(marked, 1, [rollout_with_tool_and_image(0, MARKUP)])
    marked.update(status="failed", error=f"stopped {MARKUP}")
    return root


@pytest.fixture(scope="module")
def url(runs):
    with serve_dashboard(runs) as url:
        yield url


def test_curves_are_drawn_in_both_themes_and_read_by_keyboard(page, url):
    page.goto(f"{url}/#run=first")
    expect(page.locator(".tiles")).to_contain_text(re.compile(r"Held-out reward0\.125.* → 0\.875"))
    expect(card(page, "Seconds a step").locator("li")).to_have_text(
        ["learning25%", "tools, rewards25%", "sampling50%"]
    )
    expect(page.locator(".steady")).to_contain_text("lr0.5")
    assert ink(page, "Reward", GREEN) > 100 and ink(page, "Reward", BLUE) > 10
    page.keyboard.press("t")
    assert ink(page, "Reward", GREEN_IN_THE_DARK) > 100 and not ink(page, "Reward", GREEN)
    page.get_by_label("Chart of Reward").focus()
    for key in ("End", "ArrowLeft", "ArrowLeft"):
        page.keyboard.press(key)
    expect(card(page, "Reward").locator("li")).to_have_text(
        ["training0.25", "held out0.125 (-0.875 to 1.13) at step 0"]
    )
    page.keyboard.press("Enter")
    expect(page.locator(".list .step")).to_have_text(["Step 1"])


def test_a_drag_zooms_every_chart_and_opens_nothing(page, url):
    page.goto(f"{url}/#run=first")
    box = card(page, "Reward").locator(".u-over").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.8, box["y"] + 50, steps=3)
    page.mouse.up()
    expect(page.get_by_role("button", name="Reset zoom")).to_be_visible()
    card(page, "Seconds a step").locator(".canvas").press("Home")
    expect(card(page, "Seconds a step").locator("small")).to_have_text("step 2")


def test_runs_are_compared_with_the_settings_that_differ(page, url):
    page.goto(f"{url}/#run=first")
    page.get_by_label("Compare second").press("Space")
    expect(card(page, "Settings that differ").locator("tbody tr")).to_have_text(["algorithm.lr0.50.25"])
    expect(card(page, "Reward").locator("li")).to_have_text(
        ["first0.75", "held out0.875 (-0.125 to 1.88)", "second0 at step 2"]
    )
    expect(page.get_by_label("Compare second")).to_be_focused()
    page.keyboard.press("3")
    page.get_by_label("Filter settings").fill("algorithm.name")
    expect(card(page, "Settings").locator("tbody tr")).to_have_text(["algorithm.namegrpogrpo"])


def test_a_run_is_followed_from_before_it_begins_and_through_a_resume(page, url, runs):
    page.clock.install()
    page.goto(f"{url}/#run=live")
    expect(page.locator("main")).to_contain_text('There is no run "live"')
    log_steps(folder := begin(runs / "live"), [1, 2])
    changes = [lambda: None, lambda: log_steps(folder, [3]), lambda: log_steps(resume(folder.path, 1), [7])]
    for change, reward, steps in zip(changes, (2, 3, 7), (2, 3, 2), strict=True):
        change()
        page.clock.fast_forward(2000)
        expect(card(page, "Reward").locator("li")).to_have_text([f"training{reward}"])
        expect(page.locator(".tiles .card").first).to_have_text(f"Steps{steps}")


def test_episodes_are_searched_and_walked_by_keyboard(page, url):
    page.goto(f"{url}/#run=first&view=episodes")
    expect(page.locator(".list button")).to_have_count(60)
    page.locator(".list .note").scroll_into_view_if_needed()
    expect(page.locator(".list button")).to_have_count(120)
    page.keyboard.press("/")
    page.keyboard.type("OK 14")
    expect(page.locator(".list .note")).to_have_text("11 episodes")
    page.get_by_role("searchbox").blur()
    for key in "jjk":
        page.keyboard.press(key)
    expect(page.locator(".detail h2")).to_have_text("Step 2 · task 140")
    page.reload()
    expect(page.locator(".list [aria-current]")).to_contain_text("ok 140")
    page.get_by_label("Kind").select_option("failed")
    expect(page.locator(".detail")).to_have_text("No episode matches.")


def test_a_damaged_file_of_episodes_is_named(page, url, runs):
    (runs / "second/episodes").mkdir()
    (runs / "second/episodes/train-000001.jsonl").write_text("{\n")
    page.goto(f"{url}/#run=second&view=episodes")
    expect(page.locator(".list .unreadable")).to_contain_text("train-000001.jsonl line 1 is damaged")
    shutil.rmtree(runs / "second/episodes")


def test_a_group_is_side_by_side_and_an_episode_is_a_tree_of_shaded_tokens(page, url):
    page.goto(f"{url}/#run=first&view=episodes&steps=1")
    expect(page.locator(".group > .turn")).to_have_text(["usersay"])
    expect(page.locator(".column")).to_contain_text(["tidy0.75", "ValueError: broke"])
    left, right = (column.bounding_box() for column in page.locator(".column").all())
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]
    page.get_by_role("link", name="Episode 0").press("Enter")
    expect(page.locator(".alone .branch .tokens")).to_have_text(["hi 12", "hi 13"])
    reply = page.locator(".tokens").last
    shades = reply.locator("span").evaluate_all("all => all.map(it => getComputedStyle(it).backgroundColor)")
    opacities = [float(re.search(r"([0-9.]+)\)", shade)[1]) for shade in shades]
    assert opacities[0] == 0 and opacities == sorted({*opacities})
    for _ in range(2):
        reply.press("ArrowRight")
    expect(page.locator("#tip")).to_contain_text("p 0.368 · log p -1")
    page.get_by_role("link", name="Tokens").click()
    expect(page.locator(".alone .tokens")).to_have_text(["sayhi 1", "2", "3"])


def test_markup_is_shown_as_text_everywhere_and_could_not_run_if_it_were_not(page, url):
    page.goto(f"{url}/#run=first")
    page.locator("#runs a", has_text="onerror").click()
    expect(page.locator(".finding").first).to_contain_text(f"stopped {MARKUP}")
    expect(page.locator(".steady")).to_contain_text(f"reward/{MARKUP}")
    assert not page.locator("img[src=x]").count()
    page.keyboard.press("2")
    for place in ("asked", "thought", "given", "returned", "said", "lost", "traced"):
        expect(page.locator(".detail")).to_contain_text(f"{place} {MARKUP}")
    expect(page.locator(".detail img")).to_have_js_property("naturalWidth", 12)
    assert not page.locator("img[src=x]").count() and page.title() != "run" and not page.problems
    with pytest.raises(playwright.Error, match="TrustedHTML"):
        page.evaluate("text => document.body.innerHTML = text", MARKUP)
    page.close()
    page.problems.clear()


def test_a_real_populations_lineage_is_drawn(page, url, runs):
    population = {"size": 4, "generations": 3, "margin": 0, "episodes": 2}
    settings = {"algorithm": {"name": "ppo", "rollout_steps": 32}, "train": {"env_steps": 4000}}
    run = sapwood.train(
        env="CartPole-v1",
        population=population,
        eval={"episodes": 2},
        out=runs / "bred",
        quiet=True,
        **settings,
    )
    rows = read_rows(run.path / "population.jsonl")
    copies = [row for row in rows if row["parent"] is not None]
    page.goto(f"{url}/#run=bred")
    expect(card(page, "members/*/reward").locator("li")).to_have_count(4)
    expect(page.locator(".tabs a")).to_have_text(["Curves", "Population", "Settings"])
    page.keyboard.press("2")
    expect(page.locator(".lineage button")).to_have_count(len(rows))
    copy = copies[0]
    page.locator(f'[data-key="{copy["generation"]} {copy["member"]}"]').click()
    page.keyboard.press("ArrowRight")
    expect(page.locator(f'[data-key="{copy["generation"]} {copy["parent"]}"]')).to_contain_class("ancestor")
    expect(page.locator(".ancestry .card").first.locator("thead")).to_contain_text(f"from {copy['done']:,}")
    assert page.locator(".ancestry td.changed").count()
    winner = next(row["member"] for row in rows[-4:] if row["is_leader"])
    expect(page.locator(f'[data-key="3 {winner}"]')).to_contain_text("winner")
    expect(card(page, "Lineage")).to_contain_text(f"Member {winner} is the winner")
    expect(page.get_by_role("list", name="Key")).to_contain_text("then replaced")
    expect(page.locator(".lineage .who").first).to_have_text("env steps")


def test_a_server_with_a_key_asks_for_it(page, runs):
    with serve_dashboard(runs / MARKUP.replace("/", ""), "--api-key", "right") as url:
        page.goto(f"{url}/#view=episodes")
        page.get_by_label("needs its key").fill("wrong")
        page.keyboard.press("Enter")
        page.get_by_placeholder("That was not it").fill("right")
        page.keyboard.press("Enter")
        expect(page.locator(".detail img")).to_have_js_property("naturalWidth", 12)
        page.close()
