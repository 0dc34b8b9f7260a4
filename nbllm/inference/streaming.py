"""Turns tokens into text as they come, holding back what may be half of a character or of a stop string."""

import codecs
from collections.abc import Callable, Sequence


class TextStream:
    def __init__(self, stops: Sequence[str] = (), on_text: Callable[[str], object] | None = None) -> None:
        self._stops = stops
        self._on_text = on_text
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.text = ""
        self._held = ""
        #: A stop string has come. The text ends just before it.
        self.is_stopped = False

    def add(self, spelling: bytes, is_last: bool = False) -> None:
        if self.is_stopped:
            return
        held = self._held + self._decoder.decode(spelling, is_last)
        ends = [held.index(stop) for stop in self._stops if stop in held]
        self.is_stopped = bool(ends)
        if not ends and not is_last:
            ends = [at for at in range(len(held)) if any(x.startswith(held[at:]) for x in self._stops)]
        end = min(ends, default=len(held))
        self.text = self.text + held[:end]
        self._held = held[end:]
        if end and self._on_text:
            self._on_text(held[:end])
