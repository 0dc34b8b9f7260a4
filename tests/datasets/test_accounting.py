"""Every part of a random record is in the tokens, or a notice for that record names it."""

import itertools
import random
from collections import defaultdict

import pytest

import nbllm
from nbllm.datasets.notices import Tally
from tests.datasets.templates import TEMPLATES

LEFT_OUT = ("is left out", "is invalid", "is labelled false", "is cut")
TRAILING = "turns after its last reply"
DROPS_SYSTEM = TEMPLATES["chatml"].replace("in messages", "in messages if turn.role != 'system'")
KEEPS_LAST_TWO = TEMPLATES["chatml"].replace("in messages", "in messages[-2 + add_generation_prompt :]")


class RandomRecord:
    """`marks` has each marker, and the words of which a notice must have one if the tokens lack it."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.marks = {}
        self.numbers = itertools.count()
        self.record = self.random.choice(
            [self.chat, self.sharegpt, self.alpaca, self.completion, self.text]
        )()
        self.record |= self.some(
            source=lambda: self.mark("'source'"),
            meta=lambda: {"a": [self.mark("'meta'")]},
            system=lambda: self.mark("system"),
            tools=lambda: [{"name": "tide", "description": self.mark("tools")}],
            history=lambda: [[self.mark("history", "user's turn"), self.mark("history", "assistant's turn")]],
            chat_template_kwargs=lambda: {"mood": self.mark("chat_template_kwargs")},
        )

    def mark(self, *names):
        self.marks[marker := f"mark{next(self.numbers)}x"] = names
        return marker

    def some(self, **makers):
        return {name: make() for name, make in makers.items() if self.random.random() < 0.25}

    def value(self, *names):
        shape = self.random.choice([str, str, str, lambda x: [x, "b"], lambda x: {"key": x}, self.in_parts])
        return shape(self.mark(*names, TRAILING))

    def in_parts(self, marker):
        return [{"type": "text", "text": marker, "cache": self.mark("'cache'")}]

    def call(self):
        function = {
            "name": self.mark("tool call", TRAILING),
            "arguments": {"a": self.mark("argument", TRAILING)},
        }
        return [{"id": self.mark("id of", TRAILING), "function": function, "extra": self.mark("'extra'")}]

    def turn(self, role):
        turn = {"role": role, "content": self.value(role)}
        turn |= self.some(
            name=lambda: self.mark("name", TRAILING), tags=lambda: [self.mark("'tags'", TRAILING)]
        )
        if role == "assistant":
            turn |= self.some(reasoning=lambda: self.mark("reasoning", TRAILING), loss=lambda: False)
            turn |= self.some(tool_calls=self.call) if self.random.random() < 0.4 else {}
        return turn

    def turns(self):
        roles = ["system"] * self.random.randint(0, 1) + ["user", "assistant"] * 3
        return list(map(self.turn, roles[: self.random.randint(3, len(roles))]))

    def chat(self):
        return {"messages": self.turns()}

    def sharegpt(self):
        names = {"role": "from", "content": "value"}
        return {"conversations": [{names.get(k, k): x for k, x in turn.items()} for turn in self.turns()]}

    def alpaca(self):
        extras = self.some(input=lambda: self.mark("user"), context=lambda: self.mark("context", "user"))
        return {"instruction": self.mark("user"), "output": self.value("assistant")} | extras

    def completion(self):
        extras = self.some(answer=lambda: self.mark("'answer'"), PROMPT=lambda: self.mark("'PROMPT'", "user"))
        return {"prompt": self.mark("user", "'prompt'"), "completion": self.value("assistant")} | extras

    def text(self):
        return {"text": self.mark()}


@pytest.mark.parametrize(
    "template", [*TEMPLATES.values(), DROPS_SYSTEM, KEEPS_LAST_TWO], ids=[*TEMPLATES, "no system", "last two"]
)
def test_every_marker_is_in_the_tokens_or_its_part_is_in_a_notice(chat_model, monkeypatch, template):
    notices = defaultdict(str)
    tokens = defaultdict(str)

    def note(_, notice, origin):
        notices[origin.partition(":")[0]] += f"{notice.text}. "

    monkeypatch.setattr(Tally, "note", note)
    made = [RandomRecord(seed) for seed in range(200)]
    settings = nbllm.TextSettings(chat_template=template, skip_invalid=True)
    for sample in nbllm.tokenize(chat_model, [each.record for each in made], settings).samples:
        tokens[sample.origin] += "".join(sample.pieces)
    assert len(tokens) > 120
    for number, each in enumerate(made, 1):
        origin = f"The data, record {number}"
        for marker, names in each.marks.items():
            is_named = any(name in notices[origin] for name in (*names, *LEFT_OUT))
            assert marker in tokens[origin] or is_named, (marker, each.record, notices[origin])
