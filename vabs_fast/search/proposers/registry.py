"""Selects the proposer for a search."""

from vabs_fast.scoring.crop_scorer import CropScorer
from vabs_fast.search.proposers import Proposer, attention, grounding

# In order of preference. Each returns None for a model that it does not support, and the last supports all.
_FACTORIES = (attention.create_proposer, grounding.create_proposer)


def select_proposer(scorer: CropScorer, target: str, beam_width: int) -> Proposer:
    return next(proposer for create in _FACTORIES if (proposer := create(scorer, target, beam_width)))
