"""Lets a model write questions about each sentence of some passages, and answer them from the passage.

A small model asks about the same thing again and again. So it is told which words the answer is to be, and a
second round asks for the words that no answer has yet. The examples in its prompt are model-written.
"""

import itertools
import logging
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from datetime import date
from typing import NamedTuple

from nbllm.datasets.chat.template import ChatTemplate
from nbllm.datasets.read.messages import Message, split_reasoning
from nbllm.datasets.read.passages import Passage
from nbllm.errors import NbllmError
from nbllm.evaluation.key_words import WORD, facts_in, is_number, key_words
from nbllm.formats.chat_format import THINKING
from nbllm.inference.kept_replies import KeptReplies
from nbllm.inference.loaded import LoadedModel
from nbllm.inference.prompts import prompt_tokens
from nbllm.inference.sampling import Sampler
from nbllm.progress import OnProgress, Progress
from nbllm.settings import GenerateSettings, ReadingSettings
from nbllm.text.batches import in_groups

log = logging.getLogger(__name__)

#: Each request gives about three questions.
REQUESTS_FOR_A_SENTENCE = 4
FEWEST_QUESTIONS = 5
QUESTIONS_TOKENS = 72
#: An answer has room for so many tokens more than its sentence.
SPARE_ANSWER_TOKENS = 32
#: So many sentences are finished at a time, so a model that cannot write is found out early.
SENTENCES_AT_ONCE = 48
LEAST_COVERED_SHARE = 0.6
#: An answer may have this share of key words that its passage lacks.
MOST_FOREIGN_SHARE = 0.34
_INSTRUCTION = (
    "Write three differently worded questions about the sentence, in its language. Each must have the given "
    "answer, must not contain it, and must be clear to someone who has not seen the sentence.\n\n"
)
_EXAMPLES = (
    (
        (
            "Marlow Bakery: Staff",
            "The shop is run by Ana Pike.",
            "She opens it at six and closes at noon.",
            "noon",
        ),
        "When does Marlow Bakery close?\nUntil what time can I shop at the bakery?\n"
        "What is the closing time of Ana Pike's shop?",
    ),
    (
        ("Tessel router: Specifications", "", "Type T40, Range: 90 metres.", "90 metres"),
        "What is the range of the T40?\nHow far does the Tessel T40 router reach?\n"
        "Over what distance will my T40 work?",
    ),
    (
        ("Orvane Museum", "", "Lost tickets are replaced by Hugo Stein at the front desk.", "Hugo Stein"),
        "Who replaces lost tickets at Orvane Museum?\nI can't find my museum ticket. Whom should I see?\n"
        "Which person at Orvane gives out new tickets?",
    ),
)


class Exchange(NamedTuple):
    prompt: str
    completion: str


def with_passage(passage: Passage, question: str) -> str:
    return f"{passage.text}\n\nAnswer from the text above, in one short sentence. {question}"


def _request(title: str, previous: str, sentence: str, answer: str) -> str:
    before = f"Before: {previous}\n" if previous else ""
    return f"Topic: {title}\n{before}Sentence: {sentence}\nAnswer: {answer}"


def phrases_of(sentence: str) -> list[str]:
    """Gives the runs of key words that could be an answer. Numbers and names come first, then the longest."""
    runs: list[tuple[int, int, bool]] = []
    for word in WORD.finditer(sentence):
        keys = key_words(word[0])
        if not keys:
            continue
        is_numeral = any(map(is_number, keys))
        is_value = is_numeral or (word.start() > 0 and word[0][0].isupper())
        start, stop, was_value = runs[-1] if runs else (0, 0, False)
        follows = bool(runs) and sentence[stop : word.start()] in ("", " ", "-")
        if follows and not is_numeral and (was_value or not is_value):
            runs[-1] = start, word.end(), was_value
        else:
            runs.append((*word.span(), is_value))
    runs.sort(key=lambda run: (not run[2], run[0] - run[1]))
    return [sentence[start:stop] for start, stop, _ in runs]


@dataclass
class _Sentence:
    passage: Passage
    at: int
    #: Every question that was tried, by its words.
    asked: set[str] = field(default_factory=set)
    exchanges: list[Exchange] = field(default_factory=list)

    @property
    def text(self) -> str:
        return self.passage.sentences[self.at]

    @property
    def previous(self) -> str:
        return self.passage.sentences[self.at - 1] if self.at else ""

    def wanted_answers(self) -> list[str]:
        """Gives a phrase for each request. Once there are answers, it is one that none of them has."""
        subject = key_words(self.passage.title)
        phrases = phrases_of(self.text.rpartition(": ")[2]) or phrases_of(self.text)
        phrases = ([x for x in phrases if key_words(x) - subject] or phrases)[:REQUESTS_FOR_A_SENTENCE]
        if len(self.exchanges) < FEWEST_QUESTIONS:
            return list(itertools.islice(itertools.cycle(phrases), REQUESTS_FOR_A_SENTENCE))
        answered = set().union(*(facts_in(*each) for each in self.exchanges))
        return [phrase for phrase in phrases if key_words(phrase) - subject - answered]

    def new_questions(self, reply: str, has_ended: bool) -> Iterator[str]:
        lines = reply.splitlines()
        for line in lines if has_ended else lines[:-1]:
            question = re.sub(r"^\W*(?:\d[.)]|Q\w*\s?\d?:)?\s*(?=\w|¿)", "", line).strip()
            words = " ".join(WORD.findall(question.casefold()))
            if question.endswith(("?", "？", "؟")) and words not in self.asked:
                self.asked.add(words)
                yield question

    def supports(self, exchange: Exchange) -> bool:
        """Whether an answer tells something of this sentence, and nothing that the passage does not."""
        facts = facts_in(*exchange, key_words(self.passage.title))
        own = key_words(self.text)
        foreign = facts - key_words(self.passage.text)
        has_other_numbers = any(map(is_number, facts - own - key_words(self.passage.title)))
        new_words = key_words(exchange.prompt) - key_words(self.passage.text) - {"1"}  # as in "which one"
        invents_a_number = any(map(is_number, new_words))
        is_of_sentence = bool(facts) and 2 * len(facts & own) >= len(facts)
        is_faithful = len(foreign) <= MOST_FOREIGN_SHARE * len(facts)
        return is_of_sentence and is_faithful and not (has_other_numbers or invents_a_number)


def placeholders(passages: Sequence[Passage]) -> Iterator[Exchange]:
    """Gives about as many exchanges as a model would write, and of about their length."""
    wordings = [question for _, questions in _EXAMPLES for question in questions.splitlines()]
    for number, sentence in enumerate(x for each in passages for x in each.sentences):
        for question in wordings:
            yield Exchange(f"{number}. {question}", sentence)


class Prompter:
    """Turns chats into a model's tokens. A marker that a document quotes stays text."""

    def __init__(self, model: LoadedModel, settings: ReadingSettings, today: date) -> None:
        self._tokenizer = model.tokenizer
        self._template = ChatTemplate(model.served, model.tokenizer, settings, today)
        if not self._template.exists:
            raise NbllmError(f"--objective facts needs a chat model, and {model.name} has no chat template.")
        special = model.tokenizer.special
        markers = sorted(
            (special.spellings[at] for at in special.control if at in special.spellings), key=len
        )
        self._markers = re.compile("|".join(map(re.escape, reversed(markers))) or "(?!)")

    def tokens(self, turns: Sequence[Message]) -> list[int]:
        def spaced(found: re.Match[str]) -> str:
            return f"{found[0][0]} {found[0][1:]}"

        plain = [turn | {"content": self._markers.sub(spaced, turn["content"] or "")} for turn in turns]
        variables = {THINKING: False} if self._template.mentions(THINKING) else {}
        text = self._template.render(plain, prompt=True, variables=variables)
        return prompt_tokens(text, self._tokenizer, parse_special=True)

    def close(self) -> None:
        self._template.close()


class _Writer:
    def __init__(
        self,
        model: LoadedModel,
        prompter: Prompter,
        kept: KeptReplies,
        seed: int,
        total: int,
        on_progress: OnProgress | None,
    ) -> None:
        self._model = model
        self._prompter = prompter
        self._kept = kept
        self._sampling = GenerateSettings(temperature=1, top_k=40, top_p=1, min_p=0.03, seed=seed)
        self._streams = 0
        self._on_progress = on_progress
        self._total = total
        #: The sentences' worth of work that is done.
        self._done = 0.0
        self._started = time.monotonic()

    def _replies(
        self, chats: Sequence[list[Message]], limits: Sequence[int], is_sampled: bool, work: float
    ) -> list[tuple[str, bool]]:
        """Gives each reply, and whether it has ended. They count as so many sentences' `work`."""
        tokenizer = self._model.tokenizer

        def report(progress: Progress) -> None:
            done = self._done + work * progress.done / progress.total
            left = (time.monotonic() - self._started) / done * (self._total - done)
            if self._on_progress and done >= 1:  # the first reply alone tells nothing of the time
                self._on_progress(
                    Progress(phase="questions", done=int(done), total=self._total, seconds_left=left)
                )

        streams = range(self._streams, self._streams + len(chats))
        self._streams = streams.stop
        samplers = (
            [Sampler(self._sampling, tokenizer.suppressed_ids, x) for x in streams] if is_sampled else None
        )
        prompts = list(map(self._prompter.tokens, chats))
        sampling = self._sampling.seed, streams.start
        written = self._model.write_replies(
            prompts, limits, samplers, report, kept=self._kept, sampling=sampling
        )
        self._done += work
        return [
            (split_reasoning(tokenizer.decode(x))[1].strip(), x[-1] in tokenizer.end_ids) for x in written
        ]

    def write_round(self, sentences: Sequence[_Sentence], work: float) -> None:
        shown = [
            {"role": role, "content": content}
            for fields, questions in _EXAMPLES
            for role, content in (("user", _request(*fields)), ("assistant", questions))
        ]
        shown[0]["content"] = _INSTRUCTION + shown[0]["content"]
        requests = [(each, answer) for each in sentences for answer in each.wanted_answers()]
        chats = [
            [*shown, {"role": "user", "content": _request(x.passage.title, x.previous, x.text, answer)}]
            for x, answer in requests
        ]
        replies = self._replies(chats, [QUESTIONS_TOKENS] * len(chats), True, work / 2)
        questions = [
            (each, question)
            for (each, _), reply in zip(requests, replies, strict=True)
            for question in each.new_questions(*reply)
        ]
        chats = [
            [{"role": "user", "content": with_passage(x.passage, question)}] for x, question in questions
        ]
        limits = [len(self._model.tokenizer.encode(x.text)) + SPARE_ANSWER_TOKENS for x, _ in questions]
        answers = self._replies(chats, limits, False, work / 2)
        for (each, question), (answer, has_ended) in zip(questions, answers, strict=True):
            if has_ended and each.supports(exchange := Exchange(question, answer)):
                each.exchanges.append(exchange)


def unambiguous(exchanges: Sequence[Exchange]) -> list[Exchange]:
    """Keeps each question once. One that two passages answer differently has no right answer, and goes."""
    last = {each.prompt: each for each in exchanges}
    ambiguous = {each.prompt for each in exchanges if facts_in(*each) != facts_in(*last[each.prompt])}
    return [each for each in last.values() if each.prompt not in ambiguous]


def write_questions(
    model: LoadedModel,
    passages: Sequence[Passage],
    reading: ReadingSettings,
    seed: int,
    kept: KeptReplies,
    on_progress: OnProgress | None,
) -> list[Exchange]:
    sentences = [
        _Sentence(each, at) for each in passages for at, x in enumerate(each.sentences) if key_words(x)
    ]
    if not sentences:
        raise NbllmError("The documents have no sentence to ask about.")
    log.info("%s writes questions about %s sentences, and answers them.", model.name, f"{len(sentences):,}")
    uncovered = []
    tried = 0
    with closing(Prompter(model, reading, kept.today)) as prompter:
        writer = _Writer(model, prompter, kept, seed, len(sentences), on_progress)
        for group in in_groups(sentences, SENTENCES_AT_ONCE):
            for share in (0.7, 0.3):
                writer.write_round(group, share * len(group))
            uncovered += [each.text for each in group if len(each.exchanges) < 2]
            tried += len(group)
            if tried - len(uncovered) < LEAST_COVERED_SHARE * tried:
                kept.remove()
                raise NbllmError(
                    f"{model.name} wrote usable questions for only {tried - len(uncovered)} of {tried} "
                    "sentences, so nothing was trained. Let a larger chat model write them, with "
                    "--teacher MODEL."
                )
    if uncovered:
        log.warning(
            "Sentences with fewer than two usable questions, which may not be learnt: %s (first: %r).",
            f"{len(uncovered):,}",
            uncovered[0],
        )
    return unambiguous([each for sentence in sentences for each in sentence.exchanges])
