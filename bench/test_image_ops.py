"""The image ops beside Pillow and torchvision, each library with torch's number of threads."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2 import functional as tv

from vabs_fast.ops.image import crop_patches, crop_resize, rearrange

SOURCES = {"4K": (2160, 3840), "8K": (4320, 7680), "4K portrait": (3840, 2160)}
SIDE, PATCH = 512, 16
MEAN, STD = (0.48, 0.46, 0.41), (0.27, 0.26, 0.28)
# The crop ops must be this many times as fast on a CPU. The floors leave room for one with only AVX2.
MIN_SPEEDUP = {"ours": 1, "torchvision": 1.5, "pillow": 5}


@functools.cache
def photo(height, width):
    """Returns an image of smooth colour with grain."""
    generator = torch.Generator().manual_seed(0)
    coarse = torch.randint(240, (3, 18, 32), generator=generator, dtype=torch.uint8)
    smooth = tv.resize(coarse, [height, width]).permute(1, 2, 0).contiguous()
    return smooth + torch.randint(16, smooth.shape, generator=generator, dtype=torch.uint8)


def list_corner_boxes(height, width):
    h, w = int(0.7 * height), int(0.7 * width)
    return [(x, y, x + w, y + h) for y in (0, height - h) for x in (0, width - w)]


def measure(benchmark, group, device, function):
    def call():
        result = function()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return result

    benchmark.group = group
    return benchmark.pedantic(call, rounds=9, warmup_rounds=2)


@pytest.fixture(scope="module")
def pool():
    """The baselines resize crops in parallel. Pillow has no threads, and this beats torchvision's own."""
    threads = torch.get_num_threads()
    workers = min(threads, 4)
    with ThreadPoolExecutor(
        workers, initializer=torch.set_num_threads, initargs=[threads // workers]
    ) as pool:
        yield pool
    torch.set_num_threads(threads)


def build_library_resize(library, image, boxes, filter, pool):
    """Returns a function that gives the views as uint8 NHWC. Converting the source is not part of it."""
    if library == "pillow":
        picture, resample = Image.fromarray(image.cpu().numpy()), Image.Resampling[filter.upper()]

        def view(box):
            return np.asarray(picture.crop(box).resize((SIDE, SIDE), resample))

        return lambda: torch.from_numpy(np.stack(list(pool.map(view, boxes)))).to(image.device)

    if filter == "lanczos" and (image.is_cuda or not hasattr(InterpolationMode, "LANCZOS")):
        pytest.skip("this torchvision has no Lanczos filter for this device")
    mode = InterpolationMode[filter.upper()]

    def view(box):
        x0, y0, x1, y1 = box
        # The vectorised uint8 kernel wants a dense channels-last crop.
        crop = image[y0:y1, x0:x1].contiguous().permute(2, 0, 1)
        return tv.resize(crop, [SIDE, SIDE], mode, antialias=True).permute(1, 2, 0)

    each = map if image.is_cuda else pool.map
    return lambda: torch.stack(list(each(view, boxes)))


@pytest.mark.parametrize("library", ["ours", "torchvision", "pillow"])
@pytest.mark.parametrize("filter", ["bicubic", "lanczos"])
@pytest.mark.parametrize("source", SOURCES)
def test_crop_patches(benchmark, check_speedup, device, pool, source, filter, library):
    image, boxes = photo(*SOURCES[source]).to(device), list_corner_boxes(*SOURCES[source])
    options = {"patch": PATCH, "mean": MEAN, "std": STD, "filter": filter}
    ours = functools.partial(crop_patches, image, torch.tensor(boxes, device=device), (SIDE, SIDE), **options)
    function = ours
    if library != "ours":
        views = build_library_resize(library, image, boxes, filter, pool)
        mean, std = (torch.tensor(v, device=device).repeat_interleave(PATCH**2) for v in (MEAN, STD))
        scale, shift = 1 / (255 * std), -mean / std

        def function():
            # Patchifying the bytes and normalising in place moves the least memory.
            grid = views().view(-1, SIDE // PATCH, PATCH, SIDE // PATCH, PATCH, 3).permute(0, 1, 3, 5, 2, 4)
            return grid.reshape(len(boxes), -1, 3 * PATCH**2).float().mul_(scale).add_(shift)

    patches = measure(benchmark, f"crop_patches {source} {filter}", device, function)
    torch.testing.assert_close(patches, ours(), rtol=0, atol=0.05)
    if device.type == "cpu":
        check_speedup(benchmark, library == "ours", MIN_SPEEDUP[library])


@pytest.mark.parametrize("library", ["ours", "torchvision", "pillow"])
def test_crop_resize(benchmark, check_speedup, device, pool, library):
    image, boxes = photo(*SOURCES["4K"]).to(device), list_corner_boxes(*SOURCES["4K"])
    ours = functools.partial(crop_resize, image, torch.tensor(boxes, device=device), (SIDE, SIDE))
    function = ours if library == "ours" else build_library_resize(library, image, boxes, "bicubic", pool)
    views = measure(benchmark, "crop_resize 4K bicubic", device, function)
    torch.testing.assert_close(views, ours(), rtol=0, atol=3)
    if device.type == "cpu":
        check_speedup(benchmark, library == "ours", MIN_SPEEDUP[library])


@pytest.mark.parametrize("library", ["ours", "torch"])
def test_rearrange(benchmark, device, library):
    grid, piece, count = 3, 300, 8
    image = photo(grid * piece, grid * piece).to(device)
    orders = torch.rand(count, grid**2, generator=torch.Generator().manual_seed(0)).argsort().to(device)
    ours = functools.partial(rearrange, image, orders, (grid, grid))

    def select_rows():
        sources = orders.view(count, grid, 1, grid)
        ys = sources // grid * piece + torch.arange(piece, device=device)[:, None]
        runs = image.view(-1, 3 * piece).index_select(0, (ys * grid + sources % grid).flatten())
        return runs.view(count, *image.shape)

    results = measure(
        benchmark, "rearrange 900x900 3x3 x8", device, ours if library == "ours" else select_rows
    )
    assert torch.equal(results, ours())
