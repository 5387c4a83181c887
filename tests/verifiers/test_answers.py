"""Right and wrong answers, in the ways that models write them. None is a reply with no answer."""

import asyncio

import pytest

from sapwood.data.shapes import ShapeError
from sapwood.manifest.rewards import read_term
from sapwood.verifiers.catalog import verifier_of

GSM8K = "She sells 16 - 3 - 4 = <<16-3-4=9>>9 eggs.\nThat makes 9 * 2 = $<<9*2=18>>18.\n#### 18"
MATH = [
    (GSM8K, "She makes $18 a day.", 1),
    (GSM8K, "9 * 2 = 18\n#### 18", 1),
    (GSM8K, "The answer is **18** dollars.", 1),
    (GSM8K, r"\boxed{\$18}", 1),
    (GSM8K, r"\boxed{18 \text{ dollars}}", 1),
    (GSM8K, "<answer>18 dollars</answer>", 1),
    (GSM8K, "<answer>\n$18.00\n</answer>", 1),
    (GSM8K, "#### Step 1\nShe has 9 eggs, so the answer is 18.", 1),
    (GSM8K, r"First I got \boxed{20}, but it is \boxed{18}.", 1),
    (GSM8K, r"<think>Is it \boxed{18}?</think>It is 9.", 0),
    (GSM8K, r"With 18 in mind, \boxed{180}", 0),
    (GSM8K, r"\boxed{-18}", 0),
    (GSM8K, r"\boxed{17, 18, 19}", 0),
    (GSM8K, "#### 18 million", 0),
    (GSM8K, "I am not sure.", None),
    (GSM8K, r"18 is near, so \boxed{", None),
    (GSM8K, "<think>It is 18, or", None),
    (GSM8K, None, None),
    ("#### 1,200", "That is 1200 in all.", 1),
    (1200, "That is 1,200 in all.", 1),
    (1234567, r"\boxed{1{,}234{,}567}", 1),
    (1234567, r"$1\,234\,567$", 1),
    (1234567, r"\boxed{1,234,567}", 1),
    (1200, r"\boxed{1.200}", 0),
    (0, "The answer is 0.", 1),
    (-3, "The answer is \N{MINUS SIGN}3.", 1),
    (-3, "The answer is 3.", 0),
    (1e-05, r"\boxed{0.00001}", 1),
    ("0.75", "It is 3/4.", 1),
    ("3/4", r"\boxed{\dfrac{6}{8}}", 1),
    (r"\frac{3}{4}", r"\( 0.75 \)", 1),
    (r"\frac{1}{3}", r"\boxed{0.33}", 0),
    (r"\frac{3}{4}", r"\boxed{\frac{4}{3}}", 0),
    ("2.5", r"\boxed{2\frac{1}{2}}", 1),
    ("25%", r"\boxed{25\%}", 1),
    ("12", "The area is 12 cm^2.", 1),
    ("60", "#### 60 km/h", 1),
    ("90", r"\boxed{90^\circ}", 1),
    (r"So $x = \boxed{2\sqrt{2}}$.", r"\boxed{\sqrt{8}}", 1),
    (r"2\pi", r"\boxed{2}", 0),
    ("x^2+2x+1", r"\boxed{(x+1)^2}", 1),
    ("5", r"\boxed{x = 5}", 1),
    (r"\{1, 2\}", r"\boxed{\{2, 1\}}", 1),
    ("(1, 2)", r"\boxed{(2, 1)}", 0),
    ("[0, 1)", r"\boxed{[0, 1]}", 0),
    (["2", "-2"], r"\boxed{-2}", 1),
]
EXACT = [
    ("Paris", "paris.", 1),
    ("Paris", "After some thought, the answer is **Paris**.", 1),
    ("Paris", "**Answer:** Paris", 1),
    ("Paris", "Not Lyon. <answer> Paris </answer>", 1),
    ("Paris", r"\boxed{\text{Paris}}", 1),
    ("Paris", "Paris or Lyon", 0),
    ("Paris", "The answer is not Paris.", 0),
    ("Paris", "  ", None),
    ("Paris", "<answer></answer>", None),
    ("The Beatles", "Beatles", 1),
    ("Caf\u00e9", "cafe\u0301", 1),
    (["NYC", "New York"], "new york", 1),
    ('["NYC", "New York"]', "NYC", 1),
    ("[1, 2]", "1", 0),
    ("A", "(A)", 1),
    ("A", "The", 0),
    (1200, "1,200", 1),
    ("3.5", "35", 0),
    ("5", ".5", 0),
    ("3", "-3", 0),
    ("C", "C++", 0),
]
PERSON = {"type": "object", "properties": {"age": {"type": "number"}}, "required": ["age"]}
JSON = [
    ('{"age": 3}', 1),
    ('Here it is:\n```json\n{"age": 3}\n```\nAnything else?', 1),
    ('Sure [as asked]: {"age": 3, "note": "}"} is the record.', 1),
    ({"age": 3}, 1),
    ([{"role": "user", "content": "Age?"}, {"role": "assistant", "content": '{"age": 3}'}], 1),
    ('{"age": "3"}', 0),
    ('[{"age": 3}]', 0),
    ('{"person": {"age": 3}', None),
    ("{'age': 3}", None),
    ('{"age": NaN}', None),
    ("[" * 100_000, None),
]


async def outcome(settings, task, result):
    reward = await verifier_of(read_term(settings | {"no_answer": -1})).reward(task, result)
    assert reward.parts == {"answered": reward.value != -1}
    return None if reward.value == -1 else reward.value


@pytest.mark.parametrize(("answer", "reply", "wanted"), MATH)
async def test_math(answer, reply, wanted):
    assert await outcome({"name": "math"}, {"answer": answer}, reply) == wanted


async def test_math_grades_off_the_main_thread_and_gives_up_on_a_tower_of_powers(monkeypatch):
    assert await asyncio.to_thread(asyncio.run, outcome({"name": "math"}, {"answer": "1/2"}, "0.5")) == 1
    monkeypatch.setattr("sapwood.verifiers.maths._SECONDS", 1)
    assert not await outcome({"name": "math"}, {"answer": 1}, r"\boxed{9^{9^{9^{9}}}}")


@pytest.mark.parametrize(("answer", "reply", "wanted"), EXACT)
async def test_exact(answer, reply, wanted):
    assert await outcome({"name": "exact"}, {"answer": answer}, reply) == wanted


async def test_exact_can_keep_letter_case_and_read_a_nested_field():
    settings = {"name": "exact", "normalize": False, "answer_field": "gold.text"}
    assert [await outcome(settings, {"gold": {"text": "Ab"}}, it) for it in (" Ab\n", "ab")] == [1, 0]
    with pytest.raises(ShapeError, match=r'no "gold.text" field \(found: label\)'):
        await outcome(settings, {"gold": {"label": 1}}, "Ab")


@pytest.mark.parametrize(("reply", "wanted"), JSON, ids=lambda it: str(it)[:20])
async def test_json_schema(reply, wanted):
    assert await outcome({"name": "json_schema", "shape": PERSON}, {}, reply) == wanted
    assert await outcome({"name": "json_schema"}, {"schema": PERSON}, reply) == wanted


async def test_a_schema_that_is_wrong_or_elsewhere_is_the_graders_failure(tmp_path):
    with pytest.raises(ShapeError, match="no JSON Schema"):
        await outcome({"name": "json_schema"}, {"schema": '{"type": "text"}'}, "1")
    (other := tmp_path / "other.json").write_text("{}")
    with pytest.raises(Exception, match="Unresolvable"):
        await outcome({"name": "json_schema"}, {"schema": {"$ref": other.as_uri()}}, "1")


async def test_regex_searches_the_whole_result():
    verifier = verifier_of(read_term({"name": "regex", "pattern": r"(?s)^<think>.+</think>\s*\d"}))
    assert [(await verifier.reward({}, it)).value for it in ("<think>a\nb</think> 4", "4", None)] == [1, 0, 0]
