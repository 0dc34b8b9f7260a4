"""`nbllm devices`."""

import click

import nbllm
from nbllm.units import format_bytes as size

from . import options
from .command import Command
from .output import show_result, table


@click.command(cls=Command, example="nbllm devices --check")
@options.flag(
    "--check",
    "Run every kernel on each device, and compare its result with that of one CPU thread.",
    is_flag=True,
)
@options.unused_threads
@options.as_json
def devices(check: bool, as_json: bool) -> None:
    """List the CPU, the GPUs, and which buffer runs which op."""
    found = nbllm.devices(check=check)
    cpu = found.cpu
    lines = [
        f"CPU: {cpu['model']} ({' '.join(cpu['features'])}), {cpu['vectors']} kernels, "
        f"{cpu['threads']} threads, {size(cpu['free_bytes'])} free",
        *(
            f"{gpu['name']}: {gpu['model']}, compute capability {gpu['compute_capability']}, "
            f"{size(gpu['free_bytes'])} free"
            for gpu in found.gpus
        ),
        *([f"No usable GPU: {found.no_gpu_reason}."] if found.no_gpu_reason else []),
        "",
    ]
    rows = [
        [
            op,
            *("yes" if op in runs else "no" for runs in found.buffers.values()),
            *("passed" if results[op] else "FAILED" for results in found.checks.values()),
        ]
        for op in found.buffers["CPU"]
    ]
    lines += table([["Op", *found.buffers, *(f"Check on {name}" for name in found.checks)], *rows])
    show_result(found, as_json, lines)
    if failed := [name for name, results in found.checks.items() if not all(results.values())]:
        raise nbllm.NbllmError(f"Some kernels give wrong results on {', '.join(failed)}.")
