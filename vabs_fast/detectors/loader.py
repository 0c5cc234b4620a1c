"""Reads a detector from a hub name or a directory."""

import torch
from transformers import AutoModelForZeroShotObjectDetection, AutoProcessor

from vabs_fast.detectors import owl
from vabs_fast.detectors.base import ObjectDetector
from vabs_fast.detectors.generic import GenericDetector
from vabs_fast.models.checkpoint import disable_remote_code_prompt, resolve_checkpoint
from vabs_fast.models.loader import translate_load_errors
from vabs_fast.ops.precision import Precision


@torch.inference_mode()
def load_detector(name: str, precision: Precision) -> ObjectDetector:
    with translate_load_errors(name), disable_remote_code_prompt():
        source = resolve_checkpoint(name)
        model, loading_info = AutoModelForZeroShotObjectDetection.from_pretrained(
            source, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
        )
        if missing := sorted(loading_info["missing_keys"]):
            raise ValueError(f"the checkpoint lacks {len(missing)} weights, such as {missing[0]}")
        processor = AutoProcessor.from_pretrained(source, trust_remote_code=False)
        if model.config.model_type in owl.MODEL_TYPES:
            return owl.OwlDetector(model, processor, precision)
        return GenericDetector(model, processor, precision.device)
