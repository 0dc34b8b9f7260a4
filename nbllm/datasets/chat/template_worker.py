"""Renders a chat template as transformers does. `template.py` runs this file as a process of its own.

Jinja's sandbox stops a template from reaching Python, but not from looping for ever or filling the memory.
A process can be given limits on both. Each line of standard input is a request, and gets one line in answer.

A request is a list of conversations. Each has a template's name, its variables and the renderings that are
wanted: a number of messages, and whether the prompt for a reply follows them.
"""

import faulthandler
import functools
import json
import signal
import sys
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

#: These are the template's own faults. Any other error is its refusal of one conversation.
_FAULTS = MemoryError, jinja2.TemplateSyntaxError, SecurityError, RecursionError, OverflowError
#: A rendering may have so many characters of its own, and so many for each that the template was given.
_OWN_TEXT = 2**18
_GROWTH = 16


class _Generation(Extension):
    """transformers' mark around a reply. Replies are found another way here, so it only groups."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Replaces Jinja's own filter, which would escape HTML and sort the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _limit_memory(size: int) -> None:
    with suppress(ImportError, ValueError, OSError):  # not every system has such a limit
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (size, size))


def _serve(setup: dict[str, Any]) -> None:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    now = datetime.fromisoformat(setup["now"])
    setup_size = len(json.dumps(setup))
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda layout: now.strftime(layout))

    @functools.cache
    def compiled(name: str) -> jinja2.Template:
        template = sandbox.from_string(setup["templates"][name])
        # Every rendering copies the globals, which is slow from a ChainMap.
        template.globals = dict(template.globals)
        return template

    def render(name: str, variables: dict[str, Any], longest: int) -> str | dict[str, str]:
        parts = []
        size = 0
        try:
            for part in compiled(name).generate(variables):
                parts.append(part)
                size += len(part)
                if size > longest:
                    raise MemoryError
        except _FAULTS:
            raise
        except Exception as error:  # a template can raise anything
            return {"refusal": str(error)}
        return "".join(parts)

    def render_all(request: str) -> list[list[Any]]:
        """Renders a request until the answer is large. The rest is then asked for one by one."""
        answers = []
        room = setup["characters"]
        longest = min(room, _OWN_TEXT + _GROWTH * (len(request) + setup_size))
        for name, given, cuts in json.loads(request):
            variables = setup["variables"] | given
            texts = list[Any]()
            for count, is_prompt in cuts:
                if room > 0:
                    cut = {"messages": given["messages"][:count], "add_generation_prompt": is_prompt}
                    texts.append(render(name, variables | cut, longest))
                    room -= len(texts[-1])
            answers.append(texts)
        return answers

    for request in sys.stdin:
        faulthandler.dump_traceback_later(setup["seconds"], exit=True)  # it needs no turn at the GIL
        answer: dict[str, Any]
        try:
            answer = {"texts": render_all(request)}
        except MemoryError:
            answer = {"fault": "it makes far too much text"}
        except jinja2.TemplateSyntaxError as error:
            answer = {"fault": f"it is not valid Jinja at line {error.lineno} ({error.message})"}
        except _FAULTS as error:
            answer = {"fault": f"it does what the sandbox forbids ({error})"}
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when to stop
    if sys.platform == "win32":
        signal.signal(signal.SIGBREAK, signal.SIG_IGN)
    settings = json.loads(sys.stdin.readline())
    _limit_memory(settings["memory"])
    _serve(settings)
