"""Counts what reading a data set found, and all of it that did not become tokens just as it stood."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbllm.errors import NbllmError
from nbllm.settings import TextSettings
from nbllm.settings.checks import CheckSettings

log = logging.getLogger(__name__)

#: A notice may name the data's own fields, so there could be as many as there are records.
MOST_NOTICES = 100
_PLURALS = {"is": "are", "has": "have"}


class RecordError(Exception):
    """A fault in one record. Its message gives the cause, and whoever catches it adds the place."""


class Notice(NamedTuple):
    #: The rest of a sentence after "1 sample", which begins with "is" or "has".
    text: str
    level: int = logging.WARNING
    #: Earlier versions of the reading made other tokens of such a sample, which matters to their checkpoints.
    since_reading: int = 1
    subject: str = "sample"
    #: The notice names fields that nothing has read. A check that is a function does read them.
    is_about_unused_fields: bool = False

    def counted(self, count: int) -> str:
        verb, _, rest = self.text.partition(" ")
        if count == 1:
            return f"1 {self.subject} {self.text}"
        return f"{count:,} {self.subject}s {_PLURALS[verb]} {rest}"


type Note = Callable[[Notice], object]
#: Takes a notice and its place in the file.
type NoteAt = Callable[[Notice, str], object]

_MORE = Notice(f"has further notices, beyond the first {MOST_NOTICES} kinds")


def reinterpreted(text: str, level: int = logging.INFO, subject: str = "sample") -> Notice:
    """Makes a notice about a sample of which version 1 of the reading made other tokens."""
    return Notice(text, level, since_reading=2, subject=subject)


@dataclass
class Tally:
    """Counts of the kinds of record that were read, and of the notices about them."""

    #: Records or files, by their description.
    kinds: Counter[str] = field(default_factory=Counter)
    notices: Counter[Notice] = field(default_factory=Counter)
    #: Where each notice was first given.
    origins: dict[Notice, str] = field(default_factory=dict)
    #: The fields of --field that fit some file.
    fields_applied: set[str] = field(default_factory=set)
    #: The fields that the first file has.
    field_names: list[str] = field(default_factory=list)
    has_replies: bool = False
    has_tools: bool = False
    #: The first two system prompts that differ. None stands for a conversation that has none.
    system_prompts: list[str | None] = field(default_factory=list)
    #: The records and texts that have been read, and the numbers of those that gave no sample.
    read: int = 0
    left_out: list[int] = field(default_factory=list)

    def note(self, notice: Notice, origin: str) -> None:
        if notice not in self.notices and len(self.notices) >= MOST_NOTICES:
            notice = _MORE
        self.notices[notice] += 1
        self.origins.setdefault(notice, origin)

    def note_system_prompt(self, text: str | None) -> None:
        if len(self.system_prompts) < 2 and text not in self.system_prompts:
            self.system_prompts.append(text)

    def description(self) -> dict[str, Any]:
        """Converts the tally to JSON's types, which `described` reads back."""
        notices = [(notice, count, self.origins[notice]) for notice, count in self.notices.items()]
        return vars(self) | {"notices": notices, "origins": {}, "fields_applied": sorted(self.fields_applied)}

    @classmethod
    def described(cls, description: dict[str, Any]) -> "Tally":
        counts: dict[str, Any] = {"kinds": Counter(description["kinds"]), "notices": Counter()}
        tally = cls(**description | counts)
        tally.fields_applied = set(tally.fields_applied)
        for parts, count, origin in description["notices"]:
            tally.notices[Notice(*parts)] = count
            tally.origins[Notice(*parts)] = origin
        return tally

    def sentence(self, notice: Notice) -> str:
        return f"{notice.counted(self.notices[notice])} (first: {self.origins[notice]})."

    def report_notices(self) -> None:
        for notice in self.notices:
            log.log(notice.level, "%s", self.sentence(notice))

    def report(self, name: str, has_samples: bool, settings: TextSettings) -> None:
        if isinstance(settings, CheckSettings) and settings.checks_by_function:
            for notice in list(self.notices):
                if notice.is_about_unused_fields:
                    del self.notices[notice]
        if not has_samples:
            warnings = [self.sentence(each) for each in self.notices if each.level >= logging.WARNING]
            problem = "has no usable sample" if warnings else "is empty"
            raise NbllmError(" ".join([f"{name} {problem}.", *warnings]))
        kinds = "; ".join(f"{count:,} × {kind}" for kind, count in self.kinds.items())
        log.info("%s: %s.", name, kinds)
        self.report_notices()
