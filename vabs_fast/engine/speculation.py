"""N-gram speculative decoding: drafts are copied from text that the reply is likely to repeat."""

from collections.abc import Sequence

import numpy as np

_MAX_MATCH_LENGTH = 8
_SEPARATOR = -1  # It matches no token, so neither a match nor a draft spans two texts.


class NgramProposer:
    def __init__(self, predictions: Sequence[Sequence[int]]) -> None:
        """`predictions` has the token ids of texts outside the prompt."""
        self._prediction_ids = np.array([i for ids in predictions for i in (_SEPARATOR, *ids)], np.int64)

    def propose_draft(self, ids: np.ndarray, max_length: int) -> list[int]:
        """Return the tokens that followed the longest earlier match of a suffix of `ids`.

        Among equal matches, the last prediction is preferred, and then the most recent text. A match of n
        tokens gives at most 2n + 1, since a short match is often a coincidence.
        """
        corpus = np.concatenate([[_SEPARATOR], ids, self._prediction_ids, [_SEPARATOR]])
        ends = np.flatnonzero((corpus[:-1] == ids[-1]) & (corpus[1:] != _SEPARATOR))
        if not len(ends):
            return []
        match_length = 1
        while match_length < min(_MAX_MATCH_LENGTH, len(ids)):
            longer = ends[corpus[ends - match_length] == ids[-1 - match_length]]
            if not len(longer):
                break
            ends, match_length = longer, match_length + 1
        draft = corpus[ends[-1] + 1 :][: min(max_length, 2 * match_length + 1)].tolist()
        return draft[: draft.index(_SEPARATOR)] if _SEPARATOR in draft else draft
