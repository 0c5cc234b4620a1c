"""Tensor operations that work without the rest of the package. Each picks its kernel from its inputs."""

from vabs_fast.ops import custom as custom
from vabs_fast.ops.image import crop_patches, crop_resize, rearrange
from vabs_fast.ops.scoring import FusedScores, fuse_scores, positive_logprob

__all__ = ["FusedScores", "crop_patches", "crop_resize", "fuse_scores", "positive_logprob", "rearrange"]
