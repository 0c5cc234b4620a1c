"""Any other zero-shot detector of transformers, such as Grounding DINO, on its own modules."""

import threading
from typing import Any

import torch

from vabs_fast.detectors.base import ScoredBoxes
from vabs_fast.media import Box, Picture
from vabs_fast.media.geometry import get_size
from vabs_fast.models.weights import compute_fingerprint

_MIN_SCORE = 0.02
_MAX_SIDE = 1333  # of the pixels that the processor gets; it resizes them again
_MAX_PHRASE_TOKENS = 64


class GenericDetector:
    """Its encoder fuses the image with the phrase, so no features are cached."""

    def __init__(self, model: Any, processor: Any, device: torch.device) -> None:
        self.fingerprint = compute_fingerprint(model.parameters())
        self._model, self._processor, self._lock = model.to(device), processor, threading.Lock()

    def accepts_phrase(self, phrase: str) -> bool:
        with self._lock:
            return len(self._processor.tokenizer(phrase, verbose=False).input_ids) <= _MAX_PHRASE_TOKENS

    @torch.inference_mode()
    def detect_objects(self, picture: Picture, region: Box, phrase: str) -> ScoredBoxes:
        width, height = get_size(region)
        scale = min(1, _MAX_SIDE / max(width, height))
        image = picture.to_pil(region, (max(1, round(scale * width)), max(1, round(scale * height))))
        with self._lock:
            inputs = self._processor(images=image, text=[[phrase]], return_tensors="pt")
            (result,) = self._processor.post_process_grounded_object_detection(
                self._model(**inputs.to(self._model.device)),
                threshold=_MIN_SCORE,
                target_sizes=[(height, width)],
            )
        boxes = result["boxes"].cpu() / torch.tensor([width, height] * 2)
        logits = result["scores"].logit(1e-6).cpu()
        return ScoredBoxes(boxes.numpy(), logits.numpy(), torch.empty(len(boxes), 0).numpy())

    def clear_cache(self) -> None:
        """There is no cache."""
