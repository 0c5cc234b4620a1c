"""The public ops as `torch.ops.vabs_fast`, for torch.compile and torch.export.

Each op calls its entry here only while it is being traced, so eager calls do not pay for the dispatcher.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.library import custom_op

from vabs_fast.ops import image as images
from vabs_fast.ops import scoring


@custom_op("vabs_fast::crop_resize", mutates_args=())
def crop_resize(image: Tensor, boxes: Tensor, size: Sequence[int], filter: str) -> Tensor:
    return images.crop_resize(image, boxes, size, filter)


@crop_resize.register_fake
def _(image: Tensor, boxes: Tensor, size: Sequence[int], filter: str) -> Tensor:
    return image.new_empty(boxes.shape[0], *size, 3)


@custom_op("vabs_fast::crop_patches", mutates_args=())
def crop_patches(
    image: Tensor,
    boxes: Tensor,
    size: Sequence[int],
    patch: int,
    mean: Sequence[float],
    std: Sequence[float],
    merge: int,
    filter: str,
    dtype: torch.dtype,
) -> Tensor:
    return images.crop_patches(
        image, boxes, size, patch=patch, mean=mean, std=std, merge=merge, filter=filter, dtype=dtype
    )


@crop_patches.register_fake
def _(
    image: Tensor,
    boxes: Tensor,
    size: Sequence[int],
    patch: int,
    mean: Sequence[float],
    std: Sequence[float],
    merge: int,
    filter: str,
    dtype: torch.dtype,
) -> Tensor:
    return image.new_empty(boxes.shape[0], size[0] * size[1] // patch**2, 3 * patch**2, dtype=dtype)


@custom_op("vabs_fast::rearrange", mutates_args=())
def rearrange(image: Tensor, permutations: Tensor, grid: Sequence[int]) -> Tensor:
    return images.rearrange(image, permutations, grid)


@rearrange.register_fake
def _(image: Tensor, permutations: Tensor, grid: Sequence[int]) -> Tensor:
    return image.new_empty(permutations.shape[0], *image.shape)


@custom_op("vabs_fast::positive_logprob", mutates_args=())
def positive_logprob(
    scores: Tensor, positive: Tensor, weight: Tensor | None, negative: Tensor | None, sum_logs: bool
) -> Tensor:
    return scoring.positive_logprob(scores, positive, weight=weight, negative=negative, sum_logs=sum_logs)


@positive_logprob.register_fake
def _(scores: Tensor, *_: object) -> Tensor:
    return scores.new_empty(scores.shape[0], dtype=torch.float32)


@custom_op("vabs_fast::fuse_scores", mutates_args=())
def fuse_scores(
    prior: Tensor,
    observation: Tensor | None,
    counts: Sequence[int],
    heuristic: Tensor | None,
    temperature: float,
    beta: float,
    mu: float,
    delta: float,
    level_softmax: bool,
    prior_weight: float | None,
) -> Tensor:
    """Returns the fields of `FusedScores`, stacked into one tensor."""
    fused = scoring.fuse_scores(
        prior,
        observation,
        counts,
        heuristic=heuristic,
        temperature=temperature,
        beta=beta,
        mu=mu,
        delta=delta,
        level_softmax=level_softmax,
        prior_weight=prior_weight,
    )
    return torch.stack(fused)


@fuse_scores.register_fake
def _(prior: Tensor, *_: object) -> Tensor:
    return prior.new_empty(len(scoring.FusedScores._fields), prior.shape[0], dtype=torch.float32)
