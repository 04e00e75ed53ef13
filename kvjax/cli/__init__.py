"""The `kvjax` command."""

from kvjax.cli.app import main

__all__ = ["main"]
