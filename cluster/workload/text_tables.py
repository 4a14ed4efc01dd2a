"""Tells a table whose header is unknown from a text file of prompts."""

import re
from collections import Counter
from collections.abc import Sequence

SEPARATORS = ",;\t|"

_NUMBER_OR_DATE = re.compile(r'[\s"]*-?\d[\d.,:/TZ +-]*[\s"]*')
_MOST_WORDS_IN_A_NAME = 4


def looks_like_a_table(lines: Sequence[str]) -> bool:
    """Most lines have as many cells, and those are numbers, or have a column of numbers under a name."""
    for separator in (*SEPARATORS, None):
        rows = [line.split(separator, 1000) for line in lines]
        [(width, count)] = Counter(map(len, rows)).most_common(1)
        if width < 2 or count < 2 or 2 * count <= len(rows):
            continue
        header, *body = (row for row in rows if len(row) == width)
        numeric = [n for n in range(width) if all(_NUMBER_OR_DATE.fullmatch(row[n]) for row in body)]
        has_names = separator and all(len(name.split()) <= _MOST_WORDS_IN_A_NAME for name in header)
        if len(numeric) == width or (has_names and any(not re.search(r"\d", header[n]) for n in numeric)):
            return True
    return False
