"""Scripted scores on top of real forward passes, to make a random-weight model's search predictable."""

import torch

from vabs_fast.scoring.calibration.profile import Profile, Scale


def script_verdicts(monkeypatch, reasoner, is_seen):
    """Forward passes still run. If `is_seen`, attention peaks at one cell of every view."""
    backend = reasoner.backend
    attend, choose = type(backend).score_with_attention, type(backend).score_choices

    def score_with_attention(*arguments):
        evidence, maps = attend(backend, *arguments)
        for attention_map in maps if is_seen else ():
            attention_map[:, attention_map.shape[1] // 3, attention_map.shape[2] // 3] += 1
        return torch.full_like(evidence, 6 if is_seen else -12), maps

    def score_choices(prompts, words):
        return [[0.97] + [0.01] * (len(row) - 1) for row in choose(backend, prompts, words)]

    monkeypatch.setattr(backend, "score_with_attention", score_with_attention)
    monkeypatch.setattr(backend, "score_choices", score_choices)
    # A real model's best heads are in a few of its middle layers.
    heads = backend.heads[len(backend.heads) // 2 :: 13][:12]
    monkeypatch.setattr(reasoner, "_profile", Profile(tuple(heads), Scale(-6, 6)))
