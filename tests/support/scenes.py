"""Seeded images for tests and benchmarks."""

import numpy as np
from PIL import Image, ImageDraw


def photo(width, height, seed=0):
    """Smooth colour with sharp shapes and grain on it, so that no two crops look alike."""
    rng = np.random.default_rng(seed)
    image = Image.fromarray(rng.integers(0, 256, (5, 7, 3), dtype=np.uint8)).resize((width, height))
    draw = ImageDraw.Draw(image)
    for _ in range(30):
        x, y, size = rng.integers(width), rng.integers(height), rng.integers(1, max(width, height) // 8 + 2)
        draw.ellipse((x, y, x + size, y + size), tuple(rng.integers(0, 256, 3).tolist()))
    grain = rng.integers(-6, 7, (height, width, 1), dtype=np.int16)
    return Image.fromarray((np.asarray(image) + grain).clip(0, 255).astype(np.uint8))
