"""The `stretto` command. A subcommand imports torch only when it runs."""

from collections.abc import Sequence

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, and exit."""
    from stretto.cli import app  # Only now, so that the demo's model can be imported without the command line.

    app.main(arguments)
