"""What every command shares: llama.cpp's way of spelling flags, its help, and how a failure ends."""

import difflib
import textwrap
from typing import Any

import click

from nbllm.errors import NbllmError, SettingError
from nbllm.printing import printable

from .config import config_words
from .output import notices_on_stderr, say
from .stopping import Signalled, signals_handled_by, stop_now

_PATHS = ("FILE", "FOLDER", "PATH", "MODEL", "ADAPTER")
_MOST_USED = "Most used"
_SHOWS_ALL = "nbllm.shows_all_help"
#: The sections of the help, in their order.
_HEADINGS = (
    _MOST_USED,
    "Model",
    "Data",
    "Prompt",
    "Output",
    "Shape",
    "What trains",
    "Steps",
    "Optimizer",
    "Judging the result",
    "Checking replies",
    "Learning from a teacher",
    "Rewards",
    "Checkpoints",
    "Scoring",
    "Comparing",
    "Gates",
    "Choice tasks",
    "Length and ending",
    "Sampling",
    "Memory and devices",
    "General",
)


def _needs_value(option: click.Option) -> bool:
    return not option.is_flag and not isinstance(option.flag_value, str)


def _respelt(words: list[str], options: dict[str, click.Option], context: click.Context) -> list[str]:
    respelt = []
    is_value = False
    for word in words:
        if is_value or not word.startswith("-"):
            is_value = False
        else:
            flag, equals, value = word.partition("=")
            flag = flag.replace("_", "-")  # as llama.cpp allows
            # Click would read an unknown -mg as -m with the value "g".
            if flag not in options and flag[2:3].isalpha() and not flag.startswith("--"):
                alike = difflib.get_close_matches(flag, options)
                raise click.NoSuchOption(flag, possibilities=alike, ctx=context)
            if flag in options:
                word = flag + equals + value
                is_value = not equals and _needs_value(options[flag])
        respelt.append(word)
    return respelt


def _show_all_help(context: click.Context, _: click.Parameter, is_asked: bool) -> None:
    if is_asked and not context.resilient_parsing:
        context.meta[_SHOWS_ALL] = True
        click.echo(context.get_help())
        context.exit()


class Command(click.Command):
    def __init__(
        self, *arguments: Any, example: str, most_used: str = "", has_short_help: bool = False, **details: Any
    ) -> None:
        """The help begins with the flags of `most_used`. A short one leaves the others to --help-all."""
        super().__init__(*arguments, **details)
        self._example = example
        self._most_used = most_used.split()
        self._has_short_help = has_short_help
        self.params.append(
            click.Option(
                ["--help-all"],
                is_flag=True,
                is_eager=True,
                expose_value=False,
                callback=_show_all_help,
                hidden=not has_short_help,
                help="Show every flag.",
            )
        )
        help = "Read flags from a TOML file. Those given here override them."
        self.params.append(click.Option(["--config"], metavar="FILE", expose_value=False, help=help))
        for option in self.params:
            if option.type is click.STRING and (option.metavar or "").partition(".")[0] in _PATHS:
                option.type = click.Path(readable=False)  # which checks nothing, and lets a shell complete it

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        by_flag = {flag: option for option in self.params for flag in option.opts}
        most_used = [by_flag[flag] for flag in self._most_used]
        others = [option for option in self.get_params(ctx) if option not in most_used]
        if self._has_short_help and not ctx.meta.get(_SHOWS_ALL):
            others = [by_flag["--help-all"]]
        for option in most_used + others:
            if record := option.get_help_record(ctx):
                heading = _MOST_USED if option in most_used else getattr(option, "heading", "General")
                sections.setdefault(heading, []).append(record)
        for heading in sorted(sections, key=_HEADINGS.index):
            with formatter.section(heading):
                formatter.write_dl(sections[heading])
        with formatter.section("Example"):
            lines = textwrap.wrap(
                self._example, formatter.width - 6, break_on_hyphens=False, break_long_words=False
            )
            formatter.write("  " + " \\\n    ".join(lines) + "\n")

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:  # for a shell's completion
            return super().parse_args(ctx, args)
        known = [option for option in self.get_params(ctx) if isinstance(option, click.Option)]
        options = {flag: option for option in known for flag in option.opts + option.secondary_opts}
        words = _respelt(args, options, ctx)
        values, _, given = self.make_parser(ctx).parse_args(list(words))
        if options["--config"] in given:
            ctx.meta["configs"] = [values["config"]]
            overriding = [option for option in known if option in given]
            words = config_words(values["config"], ctx, options, overriding) + words
        return super().parse_args(ctx, words)

    def invoke(self, ctx: click.Context) -> Any:
        from nbllm.file_guards import protecting  # not at the top, where it would slow --help

        try:
            with notices_on_stderr(), signals_handled_by(stop_now), protecting(*ctx.meta.get("configs", ())):
                return super().invoke(ctx)
        except SettingError as error:
            option = next((option for option in self.params if option.name == error.setting), None)
            raise click.BadParameter(error.problem if option else str(error), ctx, option) from None
        except NbllmError as error:
            raise click.ClickException(printable(str(error))) from None
        except MemoryError:
            suggestion = "Lower -c or -ub, or use a smaller model or text."
            raise click.ClickException(f"Out of memory. {suggestion}") from None
        except Signalled as stop:
            notes = " ".join(getattr(stop, "__notes__", ()))
            say(f"Stopped. {notes}" if notes else "Stopped before the end; no result was written.")
            ctx.exit(128 + stop.args[0])
