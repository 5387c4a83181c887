"""The page's comparison of two models, and its other kinds of folder: kept evaluations and recordings."""

import re

import pytest
from support.browsers import card, expect
from support.run_folders import MARKUP, begin, log_steps, serve_dashboard, user

import sapwood
from sapwood.core.episodes import Call, Rollout
from sapwood.core.messages import Tool, ToolCall, image_part
from sapwood.runs.drift import Drift, DriftReply
from sapwood.runs.episodes import EpisodeFiles, transcript
from sapwood.runs.evaluations import Evaluation
from sapwood.runs.files import write_record
from sapwood.runs.kept_evaluations import EvaluationOutput

pytestmark = pytest.mark.outside
TICKETS = [f"Order {number} came broken, and I would like my money back." for number in range(24)]
TICKETS[1] = MARKUP
ROUTE = Tool("route", "Send a ticket to a team.")


def episode(index, ticket, is_right, member=0):
    asked = ({"role": "system", "content": "Route each ticket."}, user(ticket))
    team = "refunds" if is_right else "sales"
    first = Call(
        asked, "", "tool_calls", 30, 9, "", (ToolCall("1", "route", {"team": team}),), tools=(ROUTE,)
    )
    answer = {"role": "tool", "content": f"Queued for {team}.", "tool_call_id": "1"}
    second = Call((*asked, first.message, answer), f"I sent it to {team}.", "stop", 50, 7, tools=(ROUTE,))
    task, notes = {"ticket": ticket, "team": "refunds"}, {"reasoning": f"It chose {team} for {ticket}"}
    calls = (first, second)
    return transcript(Rollout(index, member, calls=calls, reward=float(is_right), task=task, notes=notes))


def evaluated(passing, tickets=TICKETS, samples=1):
    """Return an evaluation and its episodes. `passing` has places in TICKETS."""
    passes = [TICKETS.index(ticket) in passing for ticket in tickets]
    rows = [
        episode(*task, passes[task[0]], member) for task in enumerate(tickets) for member in range(samples)
    ]
    return Evaluation(reward=sum(passes) / len(passes), episodes=len(rows)), rows


def keep(folder, model, evaluation, rows):
    folder.mkdir()
    EvaluationOutput(evaluation, None, model, "", rows).write(folder)


def log_evaluated(folder, evaluation, rows):
    folder.log_episodes("eval", folder.result.steps, rows)
    folder.log_evaluation(folder.result.steps, evaluation)
    folder.update(**{"final" if folder.result.steps else "baseline": evaluation})


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    log_evaluated(folder := begin(root / "triage"), *evaluated({0, 22, 23}))
    for passing in (range(21), range(12)):
        log_steps(folder, [0.25, 0.75])
        log_evaluated(folder, *evaluated(passing))
        folder.checkpoints.commit(folder.checkpoints.begin(folder.result.steps), None)
    folder.update(status="completed")
    keep(root / "production", "a large model", *evaluated(range(1, 23), TICKETS[::-1], samples=2))
    keep(root / "unrelated", "another model", *evaluated({0}, TICKETS[:1]))
    (recording := root / "recorded").mkdir()
    write_record(recording / "recording.json", {"provider": "https://provider.example"})
    pictured = Call((user([image_part("http://127.0.0.1:9/cat.png")]),), "A cat.", "stop", 0, 0)
    rows = [episode(0, TICKETS[0], True), transcript(Rollout(1, 0, calls=(pictured,)))]
    EpisodeFiles(recording).write("train", 1, [{**row, "model": "large-1"} for row in rows])
    return root


@pytest.fixture(scope="module")
def url(runs):
    with serve_dashboard(runs) as url:
        yield url


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def figure(value, sign=""):
    return f"{value * (1 + 1e-12):{sign}.3g}"  # browsers round a half away from zero


def expect_comparison(page, comparison):
    """The page must show what `sapwood compare` gives."""
    difference, low, high = (figure(each, "+") for each in (comparison.difference, *comparison.interval))
    expect(region(page, "Difference").locator("p b")).to_have_text(difference)
    expect(region(page, "Difference")).to_contain_text(f"interval {low} to {high}")
    for name, side in (("A", comparison.a), ("B", comparison.b)):
        expect(region(page, name).locator("b")).to_have_text(figure(side.reward))
    for name, changes in (("Better in B", comparison.better), ("Worse in B", comparison.worse)):
        expect(page.get_by_label(name).locator(".asked")).to_have_text([change.label for change in changes])


def test_a_run_is_compared_with_its_start_at_the_checkpoint_that_it_stands_for(page, url, runs):
    page.goto(f"{url}/#run=triage")
    expect(page.locator(".standing")).to_contain_text("stands for step 2, the best of 2 evaluated")
    page.get_by_role("link", name="Compare").click()
    expect_comparison(page, sapwood.compare(runs / "triage", quiet=True))
    expect(region(page, "Difference").locator("h2")).to_have_text("B is better than A")
    expect(page).to_have_url(re.compile("a_step=0&b_step=2"))
    left, right = (page.get_by_label(f"Conversation of {side}") for side in "AB")
    expect(left.locator(".tool-call")).to_have_text("routeteamsales")
    expect(right.locator(".tool-call")).to_have_text("routeteamrefunds")
    expect(right.locator(".verdict")).to_contain_text(f"It chose refunds for {MARKUP}")
    assert not page.locator("img[src=x]").count()
    left, right = left.bounding_box(), right.bounding_box()
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"] <= 1280 - right["width"]


def test_sides_and_tasks_are_chosen_by_keyboard_and_survive_a_reload_and_back(page, url, runs):
    page.goto(f"{url}/#run=triage&view=compare")
    expect(page.get_by_label("Step of A")).to_have_value("0")
    page.get_by_label("Step of B").press("ArrowDown")
    expect_comparison(page, sapwood.compare(f"{runs}/triage@0", f"{runs}/triage@4", quiet=True))
    expect(page.get_by_label("Step of B")).to_be_focused()
    page.get_by_label("Better in B").get_by_role("button").last.press("Enter")
    page.keyboard.press("j")
    expect(page.locator(".detail h2")).to_have_text("Task 22")
    page.reload()
    expect(page.get_by_label("Worse in B").locator("[aria-current]")).to_be_in_viewport()
    expect(page.get_by_label("Conversation of A")).to_contain_text("I sent it to refunds")
    page.go_back()
    expect(page.locator(".detail h2")).to_have_text("Task 1")
    page.go_back()
    expect(page.get_by_label("Step of B")).to_have_value("2")
    expect(region(page, "B").locator("b")).to_have_text("0.875")


def test_a_kept_evaluation_is_paired_by_task_whatever_its_order(page, url, runs):
    page.emulate_media(color_scheme="dark")
    page.goto(f"{url}/#run=triage&view=compare")
    page.get_by_label("Model A").select_option("production")
    expect_comparison(page, sapwood.compare(runs / "production", runs / "triage", quiet=True))
    expect(region(page, "Difference").locator("h2")).to_have_text("No clear difference")
    expect(page.locator(".pair .turn:visible", has_text=re.compile("^user"))).to_have_text(
        [f"user{TICKETS[0]}"] * 2
    )
    expect(page.get_by_label("Conversation of A").locator(".episode")).to_have_count(2)


def test_what_cannot_be_compared_says_why(page, url):
    reasons = {
        "with=unrelated": "1 of the same tasks",
        "with=gone": 'no run "gone"',
        "a_step=3": "no held-out episodes of step 3",
        "a_step=2": "A and B are the same",
    }
    for address, words in reasons.items():
        page.goto(f"{url}/#run=triage&view=compare&{address}")
        expect(region(page, "Difference")).to_contain_text(words)
        expect(page.locator(".browser")).to_be_hidden()


def test_the_episodes_of_kept_evaluations_and_recordings_are_browsed(page, url):
    page.goto(f"{url}/#run=production&text=chose+sales&kind=wrong")
    expect(page.locator("#runs h2")).to_have_text(["Runs", "Kept evaluations", "Recordings"])
    expect(page.locator("#heading")).to_contain_text("a large model · reward 0.917")
    expect(page.locator(".list .note")).to_have_text("4 episodes")
    expect(page.locator(".detail .verdict").first).to_contain_text("the reward's reasoning")
    page.locator("#runs a", has_text="recorded").click()
    expect(page.locator(".tabs a")).to_have_text(["Episodes"])
    expect(card(page, "Episode 0 · large-1")).to_contain_text(ROUTE.description)
    page.keyboard.press("j")
    expect(page.locator(".detail")).to_contain_text("not stored: http://127.0.0.1:9/cat.png")


def vowels(task, result):
    return sum(map(result.count, "aeiou")) / 4


def test_a_real_runs_named_sets_are_shown_and_compared_apart_through_its_stages(page, url, runs, model):
    sets = {name: [{"prompt": f"{name} {number}"} for number in range(4)] for name in ("main", "new")}
    (prompts := runs / "general.jsonl").write_text('{"prompt": "say hi"}\n')
    run = sapwood.train(
        model=str(model),
        tasks={"train": [{"prompt": "Go."}], "eval": sets},
        reward=vowels,
        algorithm={"name": "grpo", "lr": 0.05},
        sampling={"max_tokens": 6},
        train={"steps": 2, "tasks_per_step": 1},
        drift={"prompts": str(prompts)},
        stages=[{}, {}],
        rollout={"mode": "inline"},
        out=runs / "staged",
        quiet=True,
    )
    page.goto(f"{url}/#run=staged")
    expect(page.locator(".tiles dt")).to_contain_text(["Held-out reward, main", "Held-out reward, new"])
    expect(card(page, "Reward").locator("li")).to_contain_text(
        ["training", "held out, main", "held out, new"]
    )
    expect(page.locator(".drift th").last).to_have_text("Step 4")
    expect(page.locator(".standing")).to_contain_text("step 4, which is step 2 of stage 1")
    page.goto(f"{url}/#run=staged&view=episodes&eval_set=new&task=1&steps=4")
    expect(page.locator(".list .asked")).to_have_text(["new 1"])
    expect(page.locator(".column")).to_have_count(1)
    page.get_by_role("link", name="Compare").click()
    page.get_by_role("combobox", name="Held-out set").select_option("new")
    expect_comparison(page, sapwood.compare(run, eval_set="new", quiet=True))
    expect(page.locator(".pair .column")).to_contain_text(["usernew ", "usernew "])


def test_drift_is_shown_with_the_lost_replies_first(page, url, runs):
    kept = DriftReply(prompt="Say hi.", before="Hi.", after="Hi!", is_lost=False)
    lost = DriftReply(prompt="Name a fruit.", before="A pear.", after=MARKUP, is_lost=True)
    log_steps(folder := begin(runs / "forgetful"), [1, 2])
    folder.update(drift=Drift(step=2, kl=1.5, answered=2, lost=1, forgot=True, replies=(kept, lost)))
    page.goto(f"{url}/#run=forgetful")
    expect(page.locator(".tiles")).to_contain_text("1.5step 2 still answers 1 of 2")
    first = page.locator(".drift tbody tr").first
    expect(first.locator("td")).to_have_text(["Name a fruit.", "A pear.", f"{MARKUP}no longer answered"])
    expect(first).to_be_visible()
