"""What every command shares: llama.cpp's way of spelling flags, and how a failure ends."""

import difflib
from typing import Any

import click

from nbllm.errors import NbllmError, SettingError
from nbllm.printing import printable

from .output import notices_on_stderr, say
from .stopping import Signalled, signals_handled_by, stop_now


def _needs_value(option: click.Option) -> bool:
    return not option.is_flag and not isinstance(option.flag_value, str)


class Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = {
            flag: option
            for option in self.get_params(ctx)
            if isinstance(option, click.Option)
            for flag in option.opts + option.secondary_opts
        }
        respelt, is_value = [], False
        for word in args:
            if is_value or not word.startswith("-"):
                is_value = False
            else:
                flag, equals, value = word.partition("=")
                flag = flag.replace("_", "-")  # as llama.cpp allows
                # Click would read an unknown -mg as -m with the value "g".
                if flag not in options and flag[2:3].isalpha() and not flag.startswith("--"):
                    raise click.NoSuchOption(
                        flag, possibilities=difflib.get_close_matches(flag, options), ctx=ctx
                    )
                if flag in options:
                    word, is_value = flag + equals + value, not equals and _needs_value(options[flag])
            respelt.append(word)
        return super().parse_args(ctx, respelt)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with notices_on_stderr(), signals_handled_by(stop_now):
                return super().invoke(ctx)
        except SettingError as error:
            option = next((option for option in self.params if option.name == error.setting), None)
            raise click.BadParameter(error.problem if option else str(error), ctx, option) from None
        except NbllmError as error:
            raise click.ClickException(printable(str(error))) from None
        except MemoryError:
            raise click.ClickException(
                "Out of memory. Lower -c or -ub, or use a smaller model or text."
            ) from None
        except Signalled as stop:
            say("Stopped before the end; no result was written.")
            ctx.exit(128 + stop.args[0])
