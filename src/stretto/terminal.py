"""Keeps a user's text from acting on the terminal that shows it."""

import re


def printable(text: str) -> str:
    """`text` on one line, with escapes and other invisible characters spelt out as Python would."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def printable_lines(text: str) -> str:
    """Like `printable`, but line breaks and tabs are kept."""
    return re.sub(r"[^\n\t]+", lambda match: printable(match[0]), text)
