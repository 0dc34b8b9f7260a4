import json

import pytest

import nbllm
from tests.evaluation import tasks
from tests.support import LIGHTHOUSE, TINY, json_lines

GOOD = {"question": "The keeper lit", "choices": ["the lamp", "zq xj"], "answer": 0}


def accuracy(path, **settings):
    return nbllm.choice_accuracy(TINY, path, nbllm.ChoiceSettings(**settings))


def test_json_lines_and_llama_cpps_format_give_the_same(tmp_path):
    as_text, as_binary = (
        accuracy(write(tmp_path / "tasks", 30)) for write in (tasks.as_json_lines, tasks.as_binary)
    )
    assert as_text == as_binary
    assert (as_text.tasks, as_text.chance) == (30, pytest.approx(1 / 3))


def test_a_model_that_knows_the_text_is_better(tmp_path):
    settings = nbllm.FinetuneSettings(context=128, learning_rate=1e-3, epochs=3, val_split=0)
    nbllm.finetune(TINY, LIGHTHOUSE, tuned := tmp_path / "tuned.gguf", settings)
    result = accuracy(tasks.hellaswag(tmp_path / "tasks", 150), kind="hellaswag", compare=[tuned, TINY])
    better, same = result.comparisons
    assert better.difference == pytest.approx(better.accuracy - result.accuracy)
    assert (better.verdict, same.verdict) == ("better", "unclear")
    margin = 1.96 * 2**0.5 / 152  # Bonett and Price's, for 150 rows of which none changed
    assert same.difference_interval == pytest.approx((-margin, margin), rel=1e-4)


@pytest.mark.parametrize(
    "record",
    [
        GOOD | {"answer": "A"},
        GOOD | {"answer": 0.0},
        GOOD | {"answer": "the lamp"},
        {"ctx": GOOD["question"], "endings": GOOD["choices"], "label": "0"},
        {
            "question": GOOD["question"],
            "choices": {"text": GOOD["choices"], "label": ["1", "2"]},
            "answerKey": "1",
        },
    ],
)
def test_an_answer_may_be_spelt_as_public_sets_spell_it(tmp_path, record):
    assert accuracy(json_lines(tmp_path / "tasks.jsonl", [record])).accuracy == 1


def test_spaces_around_json_values_and_a_point_in_an_answer_change_nothing(tmp_path):
    spaced = [
        {"question": f"{q} ", "choices": [f" {x}" for x in xs], "answer": a}
        for q, xs, a in tasks.tasks(30, 3)
    ]
    assert accuracy(json_lines(tmp_path / "spaced", spaced)) == accuracy(
        tasks.as_json_lines(tmp_path / "clean", 30)
    )
    clean = tasks.winogrande(tmp_path / "clean", 9)
    (tmp_path / "points").write_text(clean.read_text().rstrip().replace("\n", ".0\n"))
    assert accuracy(tmp_path / "points", kind="winogrande") == accuracy(clean, kind="winogrande")


@pytest.mark.parametrize(
    ("kind", "write"),
    [
        ("hellaswag", tasks.hellaswag),
        ("winogrande", tasks.winogrande),
        ("multiple-choice", tasks.as_json_lines),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_with_no_last_newline_gives_the_same(tmp_path, kind, write, encoding):
    clean, saved = write(tmp_path / "clean", 8), tmp_path / "saved"
    saved.write_text(clean.read_text().rstrip(), encoding, newline="\r\n")
    assert accuracy(saved, kind=kind) == accuracy(clean, kind=kind)


@pytest.mark.parametrize(
    ("kind", "text", "cause"),
    [
        ("hellaswag", "a b\n4\nw\nx\ny\nz\n", "line 1: a task's second line is its answer"),
        ("hellaswag", "a b\n1\nw\nx\ny\nz\nc d\n2\n", "line 7: a task has six lines"),
        ("winogrande", "0,no blank here,a,b,1\n", "line 1: its sentence has no _"),
        ("winogrande", "0,the _ sank,a,b,1\n1,the _ sank,a,b,3\n", "line 2: its answer is '3'"),
        ("winogrande", "0,the _ sank, at last,a,b,1\n", "line 1: it has 6 cells"),
        ("multiple-choice", json.dumps(GOOD | {"answer": 2}), "line 1: its answer 2"),
        ("multiple-choice", json.dumps(GOOD | {"answer": True}), "its answer True"),
        ("multiple-choice", json.dumps(GOOD | {"choices": ["one"]}), "needs 2 to 100 choices"),
        ("multiple-choice", json.dumps(GOOD) + '\n{"question": "q"}', "line 2: it has no choices"),
        ("multiple-choice", json.dumps(GOOD) + "\n{", "line 2"),
        ("multiple-choice", json.dumps(GOOD | {"question": "tide " * 300}), "needs a context of"),
        ("multiple-choice", json.dumps(GOOD | {"question": "tide " * 900}), "has 4,508 characters"),
        ("multiple-choice", "", "no task to score"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_task_is_named_with_its_place_and_fault(tmp_path, kind, text, cause):
    (tmp_path / "tasks").write_text(text)
    with pytest.raises(nbllm.NbllmError, match=cause):
        accuracy(tmp_path / "tasks", kind=kind)


def test_bad_tasks_can_be_left_out_but_not_all_of_them(tmp_path, caplog):
    assert accuracy(json_lines(tmp_path / "some", [GOOD, {}, GOOD]), skip_invalid=True).tasks == 2
    assert "left out" in caplog.text
    with pytest.raises(nbllm.NbllmError, match="no task to score"):
        accuracy(json_lines(tmp_path / "none", [{}]), skip_invalid=True)


def test_a_truncated_binary_file_says_where_it_ends(tmp_path):
    path = tasks.as_binary(tmp_path / "tasks.bin", 5)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(nbllm.NbllmError, match="ends inside task 5"):
        accuracy(path)
