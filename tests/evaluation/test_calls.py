"""--check tools, and finding calls as real chat templates write them."""

import json
from datetime import date

import pytest

import nbllm
from nbllm.datasets.chat.questions import Question, read_questions
from nbllm.datasets.chat.samples import SampleReader
from nbllm.datasets.notices import Tally
from nbllm.datasets.read.sources import opened
from nbllm.evaluation.calls import Call, calls_in
from nbllm.evaluation.checks import check_for, scoring_for
from nbllm.models.loading import open_model
from tests.support import chat, json_lines, public_data

WEATHER = Call("get_weather", {"city": "São Paulo, BR", "days": 3, "metric": True})
TIME = Call("get_time", {"zone": "UTC"})


def written(*calls):
    return "\n".join(f"<tool_call>{json.dumps(call._asdict())}</tool_call>" for call in calls)


def score(expected, reply):
    question = Question(origin="a", record={}, messages=chat("Q?"), expected=expected, has_calls=True)
    return scoring_for(check_for(None, [question]), [question])(question, reply, None)


@pytest.mark.parametrize(
    ("expected", "reply", "is_right"),
    [
        (written(WEATHER, TIME), "Let me look.\n" + written(TIME, WEATHER), True),
        (
            written(TIME),
            '<tool_call>\n{"arguments":"{\\"zone\\":\\"UTC\\"}", "id":"x", "name":"get_time"}',
            True,
        ),
        (written(WEATHER), written(Call("get_weather", dict(reversed(WEATHER.arguments.items())))), True),
        (written(WEATHER), written(Call("get_weather", WEATHER.arguments | {"metric": 1})), False),
        (written(WEATHER), written(Call("get_weather", WEATHER.arguments | {"days": "3"})), False),
        (written(TIME), written(Call("get_date", TIME.arguments)), False),
        (written(TIME), written(TIME, TIME), False),
        (written(TIME, TIME), written(TIME), False),
        (written(TIME), "I cannot tell the time.", False),
        ("No tool can do that for you.", 'I only know {"zone": "UTC"}, sorry.', True),
        ("No tool can do that for you.", written(TIME), False),
        ("No tool can do that for you.", "", False),
        ("billing", "billing", True),
        ("billing", "repairs", False),
    ],
)
def test_the_check(expected, reply, is_right):
    assert score(expected, reply) == is_right


@pytest.mark.parametrize(
    "text", ["{" * 100_000, "[" * 100_000, "[f(" * 30_000 + ")]", "[f(a=b)]", "<" * 100_000]
)
def test_broken_text_has_no_calls(text):
    assert calls_in(text) == []


def expected_reply(model, rows, settings):
    try:
        with opened(rows, settings) as files:
            reader = SampleReader(open_model(model), settings, settings.context, date.today())
            return "".join(each.expected or "" for each in read_questions(reader, files, Tally()))
    except nbllm.NbllmError:  # the template takes no tools
        return ""


def test_every_real_template_that_writes_a_call_is_understood(chat_model, tmp_path):
    schema = {key: {"type": "string", "description": key} for key in WEATHER.arguments}
    parameters = {"type": "object", "properties": schema, "required": ["city"]}
    tool = {"name": WEATHER.name, "description": "Forecasts.", "parameters": parameters}
    call = {"id": "abcdefghi", "type": "function", "function": WEATHER._asdict()}
    messages = [*chat("Weather?"), {"role": "assistant", "content": "", "tool_calls": [call]}]
    rows = json_lines(
        tmp_path / "a.jsonl", [{"messages": messages, "tools": [{"type": "function", "function": tool}]}]
    )
    found = {}
    for template in sorted(public_data("templates").glob("*.jinja")):
        settings = nbllm.TextSettings(chat_template=template, context=8192)
        found[template.stem] = expected_reply(chat_model, rows, settings)
    writing = {name: text for name, text in found.items() if "Paulo" in text}
    assert len(writing) > 40
    assert {name: text for name, text in writing.items() if calls_in(text) != [WEATHER]} == {}
