"""Fails if a page of the built site links to a file that the site does not have.

    python scripts/check_site.py build/site

Zensical checks links to pages and to their headings, but not links to other files, such as examples and images.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit


def missing_files(site: Path) -> Iterator[str]:
    for page in sorted(site.rglob("*.html")):
        for link in re.findall(r'<(?:a|img)\b[^>]*\b(?:href|src)="([^"/][^"]*)"', page.read_text("utf-8")):
            parts = urlsplit(link)
            target = (page.parent / unquote(parts.path)).resolve()
            if not parts.scheme and not (target.exists() and target.is_relative_to(site.resolve())):
                yield f"{page.relative_to(site).with_suffix('.md')} links to {link}, which is not in the site."


if __name__ == "__main__":
    if problems := list(missing_files(Path(sys.argv[1]))):
        sys.exit("\n".join([*problems, "Correct the link, or add the file's folder to SITE_FILES in the Makefile."]))
