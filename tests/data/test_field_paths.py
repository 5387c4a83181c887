import pytest

from sapwood.core.errors import InputError
from sapwood.data.formats.field_paths import has_path, value_at
from sapwood.data.tasks import read_tasks
from sapwood.envs.rewards.verifier import read_field

ROW = {"a": {"b": [1, {"c": 2}], "gen_ai.prompt": {"0": 3}, "x": 4}, "a.x": 5, "text": '{"b": [6]}'}


@pytest.mark.parametrize(
    ("path", "value"), [("a.b.0", 1), ("a.b.-1.c", 2), ("a.gen_ai.prompt.0", 3), ("a.x", 5), ("text.b.0", 6)]
)
def test_a_path_means_the_same_to_fields_and_to_rewards(path, value):
    assert value_at(ROW, path) == read_field(ROW, path) == value
    assert read_tasks([ROW], "tasks.train", {"answer": path})[0]["answer"] == value


@pytest.mark.parametrize(
    "path", ["a.b.2", "a.b.-3", "a.b.c", "a.b.0.0", "a..b", "a.", "", "a.b." + "9" * 5000]
)
def test_a_path_to_nothing_is_missing(path):
    assert not has_path(ROW, path)


def test_a_path_that_no_row_has_is_an_error_that_says_where_it_ends():
    with pytest.raises(InputError, match=r'fields.prompt: no row .* has "a.b.5" \(found: a list of 2\)'):
        read_tasks([ROW], "tasks.train", {"prompt": "a.b.5"})


def test_a_path_leads_into_a_csv_cell_under_its_headers_own_spelling(tmp_path):
    (file := tmp_path / "log.csv").write_text('Log\nId,Request Body\n1,"{""q"": [""hi""]}"\n')
    assert read_tasks(str(file), "tasks.train", {"prompt": "Request Body.q.0"})[0]["prompt"] == "hi"
