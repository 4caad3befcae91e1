import logging
import tracemalloc

import numpy as np
import pytest
import torch

from mer_plugin.experiments.data import tables
from mer_plugin.experiments.errors import InputError
from mer_plugin.experiments.suites import TASKS
from mer_plugin.experiments.suites.benchmark import Data

CLEAN = "task,x,y\na,1.5,2\nb,3,4\na,5,6\n"
WITH_NOTES = "task,x,y,note\na,1.5,2,{}\nb,3,4,{}\na,5,6,fine\n"


@pytest.fixture
def read_text(tmp_path, caplog):
    caplog.set_level(logging.INFO)

    def read(text, **options):
        (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        ignore = ["Note"] * ("note" in str(text))
        tasks, _ = tables.read_tasks(tmp_path / "t.csv", "task", "y", ignore, **options)
        return {name: rows.nan_to_num(-1).tolist() for name, rows in tasks.items()}

    return read


def format_table(x, y, delimiter=";"):
    rows = [("task", "x", "y"), *zip(len(x) * "a", x, y, strict=True)]
    return "".join(delimiter.join(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", "\t").replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("1.5", '"1,5"'),
        "\ufeffMy study, 2026\n\n"
        + CLEAN.replace("task,x,y", " Task , X, Y").replace("b,", ",,\n\n  \nb,"),
        '"Unfinished title\n' + CLEAN,
        CLEAN.replace("b,", "task,x,y\nb,"),
        CLEAN.replace("2\n", "2,,,\n"),
        CLEAN.replace("a,5", "A\xa0,5"),
        CLEAN + "Source: a survey\n",
        ',y,"x",task,\n0,2,1.5,a,\n1,4,3,b,\n2,6,5, a ,\n',
        WITH_NOTES.format('"two\nlines, quoted"', '5" tall'),
        WITH_NOTES.format("caf\xe9", "").replace("4,", "4").encode("cp1252"),
    ],
)
def test_formatting_does_not_change_the_values(read_text, text):
    assert read_text(text) == {"a": [[1.5, 2], [5, 6]], "b": [[3, 4]]}


@pytest.mark.parametrize(
    ("x", "y", "decimal_mark", "expected"),
    [
        (["1.234", "987"], ["2,5", "3"], None, [[1234, 2.5], [987, 3]]),
        (["1,234", "987"], ["2.5", "3"], None, [[1234, 2.5], [987, 3]]),
        (["1.234", "9.875"], ["2.5", "3"], None, [[1.234, 2.5], [9.875, 3]]),
        (["1.234", "987"], ["2", "3"], ".", [[1.234, 2], [987, 3]]),
        (["1.234", "987"], ["2", "3"], ",", [[1234, 2], [987, 3]]),
        (["1.234.567", "1.234,5"], ["1 234", "\u22122"], None, [[1234567, 1234], [1234.5, -2]]),
    ],
)
def test_decimal_mark_comes_from_the_option_or_the_file(read_text, x, y, decimal_mark, expected):
    assert read_text(format_table(x, y), decimal_mark=decimal_mark) == {"a": expected}


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("target", ["2", "2.5"])
def test_possible_thousands_beside_integers_raise(read_text, delimiter, target):
    text = format_table(200 * ["987"] + ["1.200"], 201 * [target], delimiter)
    with pytest.raises(InputError, match=r"line 202: '1.200' in column 'x'.*thousands.*--decimal"):
        read_text(text, problem_type="regression")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("y", "z"), "no header with both.*task,x,z"),
        ("task,x,y\n", "no rows"),
        (CLEAN.replace("3", "three"), "line 3: 'three' in column 'x'.*--ignore"),
        (format_table(["1 kg", "1 kg", "2 kg", "2 kg"], "1234"), "line 2: '1 kg'"),
        (format_table(["ann", "bob", "eve", "joe"], "1234"), "too many values.*--ignore"),
        ("title\n" + CLEAN.replace("b,3", "\nb,inf"), "line 5: 'x' is infinite"),
        (WITH_NOTES.format('"two\nlines"', "").replace("3", "<3"), "line 4: '<3'"),
        (CLEAN.replace("1.5", '"1,500"'), "line 2: '1,500'.*thousands"),
        (format_table(["1.500", "2.500"], "12"), "line 2: '1.500'.*thousands"),
        (format_table(["1.5", "2.5", "3,5"], "123"), "line 4: '3,5'"),
        (CLEAN.replace("3,", "3,5,"), "line 3: the row is too long"),
        (CLEAN.replace("1.5,", "1,5,7,"), "line 2: the row is too long"),
        pytest.param(CLEAN + 700 * "a,1,2\n" + "a,1,2,3,4,5", "line 705", id="late long row"),
        pytest.param(WITH_NOTES.format("", '"' + 2**18 * "x"), "line 3.*quote", id="long quote"),
        (CLEAN.replace("b", ""), "line 3: 'task' is empty"),
        (CLEAN.replace("x", "Y"), "two columns named"),
        (WITH_NOTES.format('"dizzy', "well"), "quote"),
        (WITH_NOTES.format('"dizzy', '"well'), "line 2: a quote"),
        (b"PK\x03\x04\x00\xff", "CSV UTF-8"),
        (format_table("1234", "0101"), "--problem-type"),
        (format_table("1234", ["cat", "dog", "cat", "dog"]), "--problem-type"),
    ],
)
def test_invalid_table_raises_with_the_cause(read_text, text, message):
    with pytest.raises(InputError, match=message):
        read_text(text)


@pytest.mark.parametrize(
    ("x", "expected", "message"),
    [
        (["1", "", "N/A", "-"], [[1], [-1], [-1], [-1]], "training median in 'x'"),
        (["True", "False", "True", "True"], [[1], [0], [1], [1]], "'False', 'True'"),
        (["yes", "No", "", "YES"], [[1], [0], [-1], [1]], "merged, such as 'yes', 'YES'"),
        (2 * ["red", "none", "blue"], 2 * [[0, 0, 1], [0, 1, 0], [1, 0, 0]], "categories 'blue'"),
    ],
)
def test_missing_and_categorical_inputs_are_encoded(read_text, caplog, x, expected, message):
    rows = read_text(format_table(x, len(x) * ["0.5"]))["a"]
    assert [row[:-1] for row in rows] == expected
    assert message in caplog.text


def test_rows_without_a_target_are_left_out(read_text, caplog):
    text = format_table("1234", ["dog", "", "Cat", "cat"])
    assert read_text(text, problem_type="classification") == {"a": [[1, 1], [3, 0], [4, 0]]}
    assert "Left out 1 rows without a value in 'y'" in caplog.text


def create_benchmark(path, rows, **options):
    path.write_text("task,x,y\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))
    data = Data(str(path), "task", "y", **options)
    return TASKS["table"](data), data


def test_classification_episodes_have_every_class_of_one_task(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    rows = [(task, 10 * task + i % 3, "abc"[i % 3]) for task in range(11) for i in range(12)]
    options = {"problem_type": "classification", "shots": 2}
    benchmark, _ = create_benchmark(tmp_path / "t.csv", rows[:-4], **options)
    assert benchmark.description == "3-way 2-shot classification, standardized, 6/2/2 tasks"
    assert "task '10' has 2 rows of class 'c' and needs 3" in caplog.text
    batch = benchmark.train(8, torch.Generator().manual_seed(0))
    assert batch.support_x.shape == batch.query_x.shape == (8, 6, 1)
    offsets = batch.query_x[..., 0] - batch.support_x[:, :1, 0]
    assert torch.allclose(offsets / offsets[0, 1], batch.query_y.float(), atol=1e-4)
    with pytest.raises(InputError, match=r"0 usable tasks of 11 .*needs 5.*--shots"):
        create_benchmark(tmp_path / "t.csv", rows, **options | {"shots": 4})


def test_imputation_and_scale_come_from_the_training_tasks(tmp_path):
    [training_tasks, *_] = Data().split(range(5), 1, 1)
    rows = [
        (task, "" if i == 0 else 0.1 if task in training_tasks else 9, task + i / 4)
        for task in range(5)
        for i in range(6)
    ]
    benchmark, data = create_benchmark(tmp_path / "t.csv", rows)
    assert not benchmark.train.groups.rows[:, 0].any()
    assert benchmark.test.groups.rows[:2, 0].tolist() == pytest.approx([0, 8.9])
    std = np.std([y for task, _, y in rows if task in training_tasks], ddof=1)
    assert data.target_scale == ("y", pytest.approx(std))


def test_large_table_takes_less_than_three_times_its_size(tmp_path):
    values = np.c_[np.arange(20_000) % 7, np.random.default_rng(0).random((20_000, 9)).round(6)]
    np.savetxt(
        path := tmp_path / "t.csv", values, "%g", ",", header="task,a,b,c,d,e,f,g,h,y", comments=""
    )
    tracemalloc.start()
    tasks, _ = tables.read_tasks(path, "task", "y")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3 * path.stat().st_size
    assert np.allclose(tasks["3"], values[3::7, 1:], rtol=1e-14, atol=0)
