"""The image ops' reference definitions, in Pillow and torch. They share no code with the kernels."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor


def crop_resize_plain(image: Tensor, boxes: Tensor, size: Sequence[int], filter: str = "bicubic") -> Tensor:
    height, width = size
    pixels = image.cpu().numpy()
    views = np.empty((len(boxes), height, width, 3), np.uint8)
    for view, (x0, y0, x1, y1) in zip(views, boxes.tolist(), strict=True):
        crop = Image.fromarray(pixels[y0:y1, x0:x1])
        view[:] = np.asarray(crop.resize((width, height), Image.Resampling[filter.upper()]))
    return torch.from_numpy(views).to(image.device)


def crop_patches_plain(
    image: Tensor,
    boxes: Tensor,
    size: Sequence[int],
    *,
    patch: int,
    mean: Sequence[float],
    std: Sequence[float],
    merge: int = 1,
    filter: str = "bicubic",
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    views = crop_resize_plain(image.cpu(), boxes, size, filter)
    values = (views.float() / 255 - torch.tensor(mean).float()) / torch.tensor(std).float()
    down, across = (side // (patch * merge) for side in size)
    blocks = values.view(len(boxes), down, merge, patch, across, merge, patch, 3)
    return blocks.permute(0, 1, 4, 2, 5, 7, 3, 6).flatten(5).flatten(1, 4).to(image.device, dtype)


def rearrange_plain(image: Tensor, permutations: Tensor, grid: Sequence[int]) -> Tensor:
    rows, columns = grid
    height, width = image.shape[0] // rows, image.shape[1] // columns

    def piece(picture: Tensor, index: int) -> Tensor:
        row, column = divmod(index, columns)
        return picture[row * height : (row + 1) * height, column * width : (column + 1) * width]

    results = image.repeat(len(permutations), 1, 1, 1)
    for result, permutation in zip(results, permutations.tolist(), strict=True):
        for position, source in enumerate(permutation):
            piece(result, position).copy_(piece(image, source))
    return results
