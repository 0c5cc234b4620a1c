"""Small pieces of English, and of option lists, that several generators share."""

import random
from collections.abc import Sequence
from typing import Any


def add_article(name: str) -> str:
    return f"{'an' if name[0] in 'aeiou' else 'a'} {name}"


def build_choice_fields(right: str, wrong: Sequence[str], rng: random.Random) -> dict[str, Any]:
    """Returns the fields of an `Item` that is asked with these options, shuffled."""
    order = rng.sample([right, *wrong], len(wrong) + 1)
    return {"orders": (tuple(order),), "expected": (order.index(right),)}


def build_open_fields(right: str, metric: str = "contains") -> dict[str, Any]:
    """Returns the fields of an `Item` that is asked with no options."""
    return {"expected": (right,), "metric": metric}
