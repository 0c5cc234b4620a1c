"""Removes the think block that a server without a reasoning parser leaves in a streamed reply."""

from collections.abc import Iterable, Iterator

from vabs_fast.backends.openai.endpoint import Chunk
from vabs_fast.utils.cancellation import check_interrupt

THINK_START, THINK_END = "<think>", "</think>"


def skip_thinking(chunks: Iterable[Chunk], starts_in_thought: bool) -> Iterator[Chunk]:
    """Yield only the answer's chunks. If `starts_in_thought`, the chat template has opened the block."""
    chunks, withheld, text = iter(chunks), list[Chunk](), ""
    for chunk in chunks:
        check_interrupt()
        withheld.append(chunk)
        text = (text + chunk.text).lstrip()
        if THINK_END in text:
            withheld = [chunk._replace(text=text.partition(THINK_END)[2], logprobs=[])]
            break
        if not (starts_in_thought or THINK_START.startswith(text[: len(THINK_START)])):
            break
    else:
        # A model that may think can also answer at once, but a truncated reply has no answer yet.
        is_truncated = bool(withheld) and withheld[-1].finish_reason == "length"
        if text.startswith(THINK_START) or (starts_in_thought and is_truncated):
            withheld = [withheld[-1]._replace(text="", logprobs=[])]
    yield from withheld
    yield from chunks
