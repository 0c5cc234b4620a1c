"""Keeps the detector's features and the model's scores on disk, so that no region is encoded twice."""

import hashlib

import torch

from vabs_fast.detectors.owl import RegionFeatures
from vabs_fast.utils.filesystem import get_cache_directory, write_atomically


def load_or_compute(key, compute):
    path = get_cache_directory("find-recordings") / hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    if not path.is_file():
        value = compute()
        write_atomically(path, lambda temporary_path: torch.save(value, temporary_path))
    return torch.load(path)


def record_detector(detector):
    encode_region = detector.encode_region

    def encode_once(picture, region):
        key = detector.fingerprint, picture.digest, region
        return RegionFeatures(*load_or_compute(key, lambda: tuple(encode_region(picture, region))))

    detector.encode_region = encode_once


def record_backend(backend):
    """Only `score` is recorded, which is all that verification calls."""
    score = backend.score

    def score_once(prompt, rule):
        view, text = prompt.parts
        key = backend.describe(), view.picture.digest, view.box, view.budget, text, rule
        return load_or_compute(key, lambda: score([prompt], rule).cpu())

    backend.score = lambda prompts, rule: torch.cat([score_once(prompt, rule) for prompt in prompts])
