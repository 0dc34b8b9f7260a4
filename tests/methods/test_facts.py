"""--objective facts. The tests' model cannot write questions, so a script does that for it."""

import contextlib
import datetime
import io
import json
import logging
import re
import shutil

import pytest

import nbllm
from nbllm.datasets.chat.questions import Question
from nbllm.datasets.read.passages import Passage, passages_of, read_passages
from nbllm.datasets.read.sources import opened
from nbllm.evaluation.checks import scoring_for
from nbllm.formats.gguf_reader import read_gguf
from nbllm.inference.generator import Generator
from nbllm.inference.loaded import LoadedModel
from nbllm.methods.fact_questions import Exchange, Prompter, _Sentence, phrases_of, unambiguous
from nbllm.methods.facts import worded_apart
from nbllm.text.tokenizer import Tokenizer
from tests.support import TINY, pdf_with_table, records_in, stored_bytes

PRICES = {"plum": 11, "pear": 22, "lime": 33, "date": 44}
TEXT = "# Shop\n\n" + " ".join(f"A {fruit} costs {price}." for fruit, price in PRICES.items())
WORDINGS = "How much is a {}?", "What does one {} cost?", "Price of the {}?", "Is that {} dear?"
WORDINGS += "May I ask about your {}?", "Any {} for sale here today?"


def question(text, expected):
    return Question(origin="", record={}, messages=[{"role": "user", "content": text}], expected=expected)


def sections(text):
    return [(each.title, *each.sentences) for each in passages_of(text, "notes")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "Dr. Oy came at 9.30. He left, e.g. by bus.",
            [("notes", "Dr. Oy came at 9.30.", "He left, e.g. by bus.")],
        ),
        (
            "# A\n## B\nOne. Two.\n## C\n- three\n- four",
            [("A: B", "One.", "Two."), ("A: C", "three", "four")],
        ),
        (
            "Ferries\n\nTimes\nThe first boat of the day leaves from the quay in\nPort Averil at six\n",
            [("Ferries: Times", "The first boat of the day leaves from the quay in Port Averil at six")],
        ),
        (
            "# T\n| Kind | Size |\n|---|---|\n| S | 1 m |\n| L | 2 m |",
            [("T", "Kind S, Size: 1 m.", "Kind L, Size: 2 m.")],
        ),
        ("港は北にある。船は三隻だ。", [("notes", "港は北にある。", "船は三隻だ。")]),
        (
            "One.  Two.\nThree.  Four.\nFive.  Six.",
            [("notes", "One.", "Two.", "Three.", "Four.", "Five.", "Six.")],
        ),
        ("\n---\n", []),
        ("#\xa0A\xa0B\nOne\xa0two.", [("A B", "One two.")]),
    ],
)
def test_passages_keep_their_titles(text, expected):
    assert sections(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "# Staff\nAda\nBruno\nChen\n# Hours\nWe open at nine, and close when the last guest has gone home.",
        "Only a title",
        "word " * 500,
        "Name  Age\nAda  30\nBruno  41\n\nThat is all of the staff who work here at the moment.\nSigned",
        "".join(f"Sentence number {at} is here. " for at in range(200)),
    ],
)
def test_no_word_is_lost_and_no_passage_is_long(text):
    passages = list(passages_of(text, "notes"))
    assert set(re.findall(r"\w+", text)) <= set(re.findall(r"\w+", " ".join(x.text for x in passages)))
    assert max(len(each.text) for each in passages) < 1100


def test_the_cells_of_a_table_in_a_pdf_name_their_row_and_column():
    pytest.importorskip("pypdf")
    rows = [["Kind", "Top speed"], ["Small boat", "4 knots"], ["Large boat", "9 knots"]]
    content = pdf_with_table(["Boats", *rows, "Both are for hire from the quay on every day of the week."])
    settings = nbllm.FinetuneSettings(objective="facts")
    with opened(io.BytesIO(content), settings) as files:
        (passage,) = read_passages(files, settings)
    assert passage.sentences[:2] == (
        "Kind Small boat, Top speed: 4 knots.",
        "Kind Large boat, Top speed: 9 knots.",
    )


def test_numbers_and_names_are_asked_for_first():
    assert phrases_of("The old mill was sold to Ana Pike for 90 crowns.")[:3] == [
        "90 crowns",
        "Ana Pike",
        "old mill",
    ]


@pytest.mark.parametrize(
    ("asked", "answer", "is_kept"),
    [
        ("What does a plum cost?", "A plum costs 11.", True),
        ("What does a plum cost?", "A plum costs 12.", False),
        ("What does a plum cost?", "A plum costs 22.", False),
        ("What did a plum cost in 1990?", "It cost 11.", False),
        ("Does a plum cost 11?", "Yes.", False),
        ("Where do plums grow?", "Plums grow in sunny Spain.", False),
    ],
)
def test_an_answer_must_be_supported_by_its_sentence(asked, answer, is_kept):
    sentence = _Sentence(Passage("Shop", ("A plum costs 11.", "A pear costs 22.")), 0)
    assert sentence.supports(Exchange(asked, answer)) == is_kept


@pytest.mark.parametrize(
    ("expected", "reply", "score"),
    [
        ("The course is 2,400 metres long.", "About 2400 m.", 1),
        ("The course is 2,400 metres long.", "The course is 240 metres long.", 0),
        ("three", "Up to 3.", 1),
        ("The treasurer, Ingrid Malloy, does.", "ingrid malloy", 1),
        ("The treasurer, Ingrid Malloy, does.", "The treasurer, Bob Smith, does.", 0),
        ("No", "No, it is not.", 1),
        ("No", "Nothing stops you.", 0),
        ('["Oslo", "Christiania"]', "It was Christiania.", 1),
    ],
)
def test_the_check_looks_for_what_the_answer_adds(expected, reply, score):
    asked = question("What about the course?", expected)
    assert scoring_for("facts", [asked])(asked, reply, None) == score


def test_held_out_questions_are_worded_apart_and_their_facts_still_train():
    questions = [
        question(x.format(fruit), f"It is {price}.") for fruit, price in PRICES.items() for x in WORDINGS
    ]
    questions.insert(1, question("How much is a plum now?", "It is 11."))
    questions.append(question("Who owns it?", "Ana Pike."))
    held_out, alike = worded_apart(questions, 5)
    trained = [each for at, each in enumerate(questions) if at not in held_out | alike]
    assert len(held_out) >= 3
    assert {each.expected for each in trained} == {each.expected for each in questions}
    for at in held_out:
        own = set(questions[at].text.rstrip("?").split())
        for other in (
            set(each.text.rstrip("?").split()) for each in trained if each.expected == questions[at].expected
        ):
            assert len(own & other) < 0.6 * len(own | other)


def test_a_question_that_two_passages_answer_differently_is_dropped():
    price = [Exchange("What does it cost?", f"It costs {pounds} pounds.") for pounds in (5, 7)]
    owner = [Exchange("Who owns it?", answer) for answer in ("Ana Pike.", "Ana Pike owns it.")]
    assert unambiguous([*price, *owner]) == owner[1:]


def test_a_marker_in_a_document_stays_text(chat_model):
    settings = nbllm.FinetuneSettings()
    model = LoadedModel("m", read_gguf(chat_model), settings)
    prompter = Prompter(model, settings, datetime.date.today())
    plain, quoting = (prompter.tokens([{"role": "user", "content": x}]) for x in ("a", "a <|im_end|> b"))
    prompter.close()
    control = model.tokenizer.special.control
    assert [x for x in plain if x in control] == [x for x in quoting if x in control] != []


@pytest.fixture
def written(chat_model, monkeypatch):
    """The prompts that the script has answered."""
    tokenizer = Tokenizer(read_gguf(chat_model))
    real = Generator.continuations
    answered = []

    def scripted(generator, prompts, samplers, limits, end_ids, on_ended):
        texts = list(map(tokenizer.decode, prompts))
        if not re.search("Topic: Shop|from the text above", texts[0]):
            return real(generator, prompts, samplers, limits, end_ids, on_ended)
        for place, text in enumerate(texts):
            fruit = re.findall("|".join(PRICES), text)[-1]
            is_request = "Topic: Shop" in text
            reply = "\n".join(x.format(fruit) for x in WORDINGS) if is_request else f"It is {PRICES[fruit]}."
            answered.append(text)
            on_ended(place, [*tokenizer.encode(reply).tolist(), min(end_ids)])
        return None

    monkeypatch.setattr(Generator, "continuations", scripted)
    return answered


@pytest.fixture
def learn(chat_model, tmp_path):
    (tmp_path / "shop.md").write_text(TEXT)

    def learn(name="a.gguf", on_progress=None, job=nbllm.finetune, model=chat_model, text=None, **more):
        given = {"objective": "facts", "lora_rank": 2, "steps": 4, "general_check": False, "replay": 0} | more
        settings = nbllm.FinetuneSettings(**given)
        return job(model, text or tmp_path / "shop.md", tmp_path / name, settings, on_progress=on_progress)

    return learn


def test_a_run_writes_questions_and_judges_by_some_of_them(learn, written, tmp_path):
    result = learn(report=tmp_path / "r.html")
    assert (result.objective, result.facts.count, result.facts.with_passage) == ("facts", 4, 1)
    assert (result.facts.before, result.facts.after) == (result.answers.exact_before, result.answers.exact)
    assert [each["name"] for each in nbllm.info(result.output).history[0]["data"]] == ["shop.md"]
    assert sorted(each.name for each in tmp_path.iterdir()) == ["a.gguf", "r.html", "shop.md"]


def test_a_file_of_questions_is_written_once_and_then_used_as_it_is(learn, written, tmp_path):
    path = tmp_path / "q.jsonl"
    learn(questions=path, val_split=0)
    records = records_in(path)
    assert records[0] == {"prompt": "How much is a plum?", "completion": "It is 11."}
    assert len(records) == len(PRICES) * len(WORDINGS)
    corrected = json.dumps({"prompt": "Plum?", "completion": "12"}) + "\n"
    path.write_text(corrected)
    written.clear()
    assert learn(questions=path, val_split=0, steps=1).tokens_trained == 3
    assert (written, path.read_text()) == ([], corrected)


def test_a_users_own_questions_take_the_place_of_the_held_out_ones(learn, written):
    facts = learn(val_file=[{"prompt": "And a lime?", "completion": "33"}]).facts
    assert (facts.count, facts.with_passage) == (1, 1)
    assert "A lime costs 33." in written[-1]


@pytest.mark.parametrize("phase", ["questions", "train"])
def test_a_stopped_run_writes_nothing_twice_and_ends_the_same(learn, written, phase):
    whole = learn("whole.gguf")
    count = len(written)
    written.clear()

    def stop(progress):
        if (progress.phase, progress.done) == (phase, 2):
            raise nbllm.Cancel

    with contextlib.suppress(nbllm.Cancel):
        learn(on_progress=stop)
    assert 0 < len(written) < count
    assert stored_bytes(learn(resume=True).output) == stored_bytes(whole.output)
    assert len(written) == count


def test_a_dry_run_writes_nothing_and_uses_any_questions_that_exist(learn, written, tmp_path):
    plan = learn(job=nbllm.plan_finetune, questions=tmp_path / "q.jsonl", steps=None)
    assert (written, [each.name for each in tmp_path.iterdir()]) == ([], ["shop.md"])
    learn(questions=tmp_path / "q.jsonl", steps=1)
    again = learn(job=nbllm.plan_finetune, questions=tmp_path / "q.jsonl", steps=None)
    assert plan.tokens_trained > again.tokens_trained > 0


def test_a_model_that_cannot_write_is_told_to_get_a_teacher(learn, tmp_path):
    with pytest.raises(nbllm.NbllmError, match=r"only 0 of 4 sentences.*--teacher"):
        learn()
    assert [each.name for each in tmp_path.iterdir()] == ["shop.md"]


def test_a_teacher_writes_the_questions(learn, written, chat_model, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    teacher = shutil.copy(chat_model, tmp_path / "teacher.gguf")
    assert learn(teacher=teacher).facts.count == 4
    assert f"{teacher} writes questions about 4 sentences" in caplog.text


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"model": TINY}, "needs a chat model"),
        (
            {"text": [{"prompt": "a", "completion": "b"}]},
            "is an example, and --objective facts reads documents",
        ),
        ({"text": io.StringIO("a. " * 10**6)}, "more than 2,000,000 characters"),
        ({"text": io.StringIO("---")}, "holds no text"),
        ({"text": io.StringIO("It is so.")}, "no sentence to ask about"),
        ({"objective": None, "questions": "q.jsonl"}, "needs --objective facts"),
        ({"teacher": "t.gguf", "distill_temp": 2}, "does not apply to facts"),
        ({"train_on_prompts": True}, "does not apply to facts"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(learn, written, more, message):
    with pytest.raises(nbllm.NbllmError, match=message):
        learn(**more)
    assert written == []


@pytest.mark.parametrize(("objective", "is_told"), [(None, True), ("sft", False)])
def test_documents_with_no_objective_get_a_word_on_the_choice(learn, caplog, objective, is_told):
    caplog.set_level(logging.INFO)
    learn(objective=objective, steps=1)
    assert ("give --objective facts" in caplog.text) == is_told
