"""OWL-ViT and OWLv2, with the vision encoder on our kernels.

Their image features do not depend on the phrase, so a second phrase costs one matrix-vector product a region.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from cachetools import LRUCache
from torch import Tensor
from torchvision.ops import box_convert

from vabs_fast.detectors.base import ScoredBoxes
from vabs_fast.media import Box, Picture
from vabs_fast.media.geometry import get_size
from vabs_fast.models.layers import build_clip_block, build_mlp
from vabs_fast.models.weights import Weights, compute_fingerprint
from vabs_fast.ops.attention import Segments
from vabs_fast.ops.precision import Precision

MODEL_TYPES = ("owlvit", "owlv2")
_FEATURE_CACHE_BYTES = 128 << 20
_CACHED_PHRASE_COUNT = 256
_QUICK_GELU_SCALE = 1.702
_PROMPT = "a photo of a {}"  # A bare noun ranks boxes worse.
# Tiles are for small objects, which have edges. Uniform patches are dropped, as in OWLv2's training.
_TILE_PATCH_FRACTION = 0.5


class RegionFeatures(NamedTuple):
    """One row for each patch, on the host. Its logit is `embeddings @ phrase_embedding + biases`."""

    embeddings: Tensor
    biases: Tensor
    boxes: Tensor


class OwlDetector:
    """It takes ownership of `model`, whose vision weights are freed as they are converted."""

    def __init__(self, model: Any, processor: Any, precision: Precision) -> None:
        self.fingerprint = compute_fingerprint(model.parameters())
        self._model, self._processor, self._precision = model, processor, precision
        self._clip = getattr(model, model.config.model_type)
        vision_model, weights = self._clip.vision_model, Weights(precision, True).select_vision_precision()
        self._input_side: int = vision_model.config.image_size
        self._blocks = [
            build_clip_block(weights, layer, _build_mlp(layer.mlp, weights))
            for layer in vision_model.encoder.layers
        ]
        vision_model.encoder = None
        model.to(precision.device)
        self._features: LRUCache[object, RegionFeatures] = LRUCache(
            _FEATURE_CACHE_BYTES, lambda features: sum(tensor.nbytes for tensor in features)
        )
        self._phrase_embeddings: LRUCache[str, Tensor] = LRUCache(_CACHED_PHRASE_COUNT)
        self._lock = threading.Lock()

    def accepts_phrase(self, phrase: str) -> bool:
        with self._lock:
            return len(self._tokenize(phrase)[0]) <= self._model.config.text_config.max_position_embeddings

    @torch.inference_mode()
    def detect_objects(self, picture: Picture, region: Box, phrase: str) -> ScoredBoxes:
        key = picture.digest, picture.size, region  # It holds no pixels, so the cache keeps no picture alive.
        with self._lock:
            if (features := self._features.get(key)) is None:
                features = self._features[key] = self.encode_region(picture, region)
            if (embedding := self._phrase_embeddings.get(phrase)) is None:
                embedding = self._phrase_embeddings[phrase] = self._encode_phrase(phrase)
        logits = features.embeddings @ embedding + features.biases
        return ScoredBoxes(features.boxes.numpy(), logits.numpy(), features.embeddings.numpy())

    def clear_cache(self) -> None:
        with self._lock:
            self._features.clear()

    def encode_region(self, picture: Picture, region: Box) -> RegionFeatures:
        model, vision_model, precision = self._model, self._clip.vision_model, self._precision
        size = self._get_input_size(region)
        pixels = self._processor.image_processor(picture.to_pil(region, size), return_tensors="pt")
        patch_fraction = 1 if region == picture.box else _TILE_PATCH_FRACTION
        x, indices = self._embed_patches(pixels.pixel_values[0].to(precision.device), patch_fraction)
        segments = Segments.equal(1, len(x), x.device)
        x, residual = x.to(precision.dtype), torch.zeros_like(x, dtype=precision.dtype)
        for block in self._blocks:
            x, residual = block(x, residual, lambda q, k, v: precision.attend_in_tower(q, k, v, segments))
        x = vision_model.post_layernorm((x + residual).float())
        x = model.layer_norm(x[1:] * x[:1])

        head = model.class_head
        scales = F.elu(head.logit_scale(x)) + 1
        boxes = box_convert((model.box_head(x) + model.box_bias[indices]).sigmoid(), "cxcywh", "xyxy")
        return RegionFeatures(
            embeddings=(F.normalize(head.dense0(x), dim=1) * scales).cpu(),
            biases=(head.logit_shift(x) * scales)[:, 0].cpu(),
            boxes=boxes.cpu() * self._input_side / torch.tensor(size).repeat(2),
        )

    def _embed_patches(self, pixels: Tensor, fraction: float) -> tuple[Tensor, Tensor]:
        """Return the tokens of the class and of the patches of highest variance, and the patches' indices."""
        vision_model = self._clip.vision_model
        embeddings, side = vision_model.embeddings, vision_model.config.patch_size
        patches = pixels.unfold(1, side, side).unfold(2, side, side).permute(1, 2, 0, 3, 4)
        patches = patches.reshape(-1, len(pixels), side * side)
        indices = patches.var(2).sum(1).topk(round(fraction * len(patches))).indices.sort().values
        positions = embeddings.position_embedding.weight
        x = F.linear(patches[indices].flatten(1), embeddings.patch_embedding.weight.flatten(1))
        x = torch.cat([embeddings.class_embedding + positions[:1], x + positions[1 + indices]])
        return vision_model.pre_layernorm(x), indices

    def _get_input_size(self, region: Box) -> tuple[int, int]:
        """OWL-ViT's processor stretches a region to a square, and OWLv2's pads it at the bottom or right."""
        if not getattr(self._processor.image_processor, "do_pad", False):
            return self._input_side, self._input_side
        width, height = get_size(region)
        scale = self._input_side / max(width, height)
        return max(1, round(scale * width)), max(1, round(scale * height))

    def _tokenize(self, phrase: str) -> Tensor:
        return self._processor.tokenizer(
            _PROMPT.format(phrase), return_tensors="pt", split_special_tokens=True, verbose=False
        ).input_ids

    def _encode_phrase(self, phrase: str) -> Tensor:
        pooled = self._clip.text_model(self._tokenize(phrase).to(self._precision.device)).pooler_output
        return F.normalize(self._clip.text_projection(pooled), dim=1)[0].cpu()


def _build_mlp(mlp: Any, weights: Weights) -> Callable[[Tensor], Tensor]:
    """Quick GELU is silu(s * x) / s. With s folded into the weights, it is one in-place operation."""
    if mlp.config.hidden_act != "quick_gelu":
        return build_mlp(weights, mlp.fc1, mlp.activation_fn, mlp.fc2)
    for parameter in (mlp.fc1.weight, mlp.fc1.bias):
        parameter.data = parameter.data * _QUICK_GELU_SCALE
    mlp.fc2.weight.data = mlp.fc2.weight.data / _QUICK_GELU_SCALE
    return build_mlp(weights, mlp.fc1, torch.nn.SiLU(inplace=True), mlp.fc2)
