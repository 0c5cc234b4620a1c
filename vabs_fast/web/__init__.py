"""The trace page, the server's live page, and the evidence that they show."""

from collections.abc import Sequence

from vabs_fast.media import MediaSource
from vabs_fast.result import Result, Solution


def trace_page(result: Result | Solution, image: MediaSource, filenames: Sequence[str] | None = None) -> str:
    """Return a result with its evidence and its search, as HTML. `image` is the media of the question.

    `filenames` are shown as the input's names. The default is the paths in `image`.
    """
    from vabs_fast.web.pages import render_trace_page  # `web.evidence` is used without the templates.

    return render_trace_page(result, image, filenames)
