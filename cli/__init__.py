"""The `nbllm` command: flags, progress and exit codes over the public API."""
