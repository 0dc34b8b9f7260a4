"""The manual is short, its links lead somewhere, and its samples and its list of flags are true."""

import json
import re

import pytest

import nbllm
from tests import flags_page
from tests.support import ROOT

MANUAL = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("docs/guides/*.md")]
PAGES = [*MANUAL, *ROOT.glob("docs/internals/*.md"), *ROOT.glob("CHANGELOG.md")]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_manual_is_short():
    assert sum(len(page.read_text("utf-8").split()) for page in MANUAL) <= 14_000


def test_the_page_of_flags_is_current():
    assert flags_page.PAGE.read_text("utf-8") == flags_page.page()


def test_every_link_to_a_page_leads_to_its_heading():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            if not path.endswith(".md") and path:  # the tests may have a wheel in place of the source
                continue
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def samples_with_replies():
    blocks = re.findall(r"^```json\n(.*?)^```", (ROOT / "docs/data.md").read_text("utf-8"), re.M | re.S)
    records = [json.loads(line) for block in blocks for line in block.splitlines()]
    return [each for each in records if list(each) != ["prompt"] and not {"choices", "label"} & each.keys()]


@pytest.mark.parametrize("record", samples_with_replies(), ids="-".join)
def test_a_sample_of_data_has_tokens_that_train(chat_model, record):
    template = (
        "{{ tools }}{% for x in messages %}{{ x.role }}: {{ x.content }}{{ x.tool_calls }}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )
    (sample,) = nbllm.tokenize(chat_model, [record], nbllm.TextSettings(chat_template=template)).samples
    assert any(sample.trained)
