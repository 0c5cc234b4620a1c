"""Compares our search with the oracle's."""

import pytest

from vabs_fast.search.node import get_best_node


def winners(result):
    """Each target's winning crop. Random weights deny some of them, and those have no box."""
    targets = dict.fromkeys(node.target for node in result.trace)
    best = {
        target: get_best_node([node for node in result.trace if node.target == target]) for target in targets
    }
    assert result.boxes == {
        target: node.state for target, node in best.items() if target not in result.missing
    }
    return {target: node.state for target, node in best.items()}


def assert_same_search(result, expected, tolerance=2e-4):
    box, nodes = expected
    assert list(winners(result).values()) == [box]
    assert [node.state for node in result.trace] == [node["box"] for node in nodes]
    names = {"prior_evidence": "thought", "observer_evidence": "seen", "prior_weight": "weight"}
    for field in (*names, "prior", "observation", "score"):
        theirs = [node[names.get(field, field)] for node in nodes]
        assert [getattr(node, field) for node in result.trace] == pytest.approx(theirs, abs=tolerance), field
