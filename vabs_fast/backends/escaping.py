"""Escapes control tokens in users' text, for tokenizers that read a whole prompt as one string."""

import re

ZERO_WIDTH_SPACE = "\u200b"
_CONTROL_TOKEN_PATTERN = re.compile(r"<[^\s<>]{1,40}>")


def escape_controls(
    text: str, controls: re.Pattern[str] = _CONTROL_TOKEN_PATTERN, separator: str = ZERO_WIDTH_SPACE
) -> str:
    """Insert `separator` into each control token, so that it is tokenized as text.

    The default pattern is for an unknown vocabulary, and matches anything like `<eos>`.
    """
    return controls.sub(lambda match: f"{match[0][0]}{separator}{match[0][1:]}", text)
