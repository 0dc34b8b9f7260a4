"""The command line under mpiexec: the first rank speaks for all, and all exit as it does."""

import os
import sys
import traceback
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import click

from nbllm import NbllmError, cluster
from nbllm.errors import LostRankError
from nbllm.printing import printable

from .output import replace_closed_streams, say, use_utf8_on_windows

#: The other commands run on the first rank alone.
DIVIDED = ("finetune", "perplexity")


class Group(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        replace_closed_streams()
        use_utf8_on_windows()
        rank, size = cluster.launched()
        if size == 1:
            return super().main(*arguments, **options)
        with (
            Path(os.devnull).open("w") as nowhere,
            redirect_stdout(nowhere if rank else sys.stdout),
            redirect_stderr(nowhere if rank else sys.stderr),
        ):
            code = self._exit_code(*arguments, **options)
        # A launcher ends every rank once one has failed, so none may leave before the first has spoken.
        try:
            with cluster.joined() as ranks:
                code = next(filter(None, ranks.gather(code)), 0)
        except LostRankError as error:  # the first rank may be out of reach, so each speaks for itself
            if rank or not code:
                say(f"Error: {error}")
            code = 1
        except NbllmError:  # there is no MPI
            code = 0 if rank else code
        sys.exit(code)

    def _exit_code(self, *arguments: Any, **options: Any) -> int:
        try:
            super().main(*arguments, **options)
        except SystemExit as ending:
            return int(ending.code or 0)
        except Exception:
            traceback.print_exc()
        return 1

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        cluster.current().require_same(lambda: {"its command": args[0]})
        if cluster.current().size > 1 and args[0] not in DIVIDED:
            if not cluster.current().is_first:
                ctx.exit()
            ctx.with_resource(cluster.alone())
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with cluster.joined():
                try:
                    return super().invoke(ctx)
                except click.exceptions.Exit as error:  # which is no failure of this rank
                    ending = error
        except NbllmError as error:
            raise click.ClickException(printable(str(error))) from None
        raise ending
