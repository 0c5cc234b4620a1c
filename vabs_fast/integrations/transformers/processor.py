"""Caches an image processor's outputs, and speeds up its resizes without changing any pixel.

An image processor saves its instance attributes as its config, so it is patched by changing its class.
"""

import functools
import os
from typing import Any

import numpy as np
import torch
from PIL.Image import Image, Resampling
from transformers.image_processing_backends import PilBackend, TorchvisionBackend
from transformers.image_utils import is_valid_image

from vabs_fast.integrations.transformers.memo import OutputCache
from vabs_fast.media.image import split_into_bands
from vabs_fast.models.base import RESIZE_FILTERS
from vabs_fast.ops.image import crop_resize

_CACHE_BYTES = 256 << 20
# The native architectures' processors. Others may call `view` on an image, which needs it to be contiguous.
_CHANNELS_LAST_PROCESSORS = ("Idefics3", "SmolVLM", "Qwen2VL", "GotOcr2")


@functools.cache
def _get_cache(process_id: int) -> OutputCache:
    """A forked data loader must not inherit a lock that another thread holds."""
    return OutputCache(_CACHE_BYTES)


def clear_processor_cache() -> None:
    _get_cache(os.getpid()).clear()


def patch_image_processor(image_processor: Any) -> None:
    stock_class: type = type(image_processor)
    if stock_class.__module__.startswith("transformers."):  # A user's subclass may be random.
        image_processor.__class__ = _build_subclass(stock_class)


def unpatch_image_processor(image_processor: Any) -> None:
    if isinstance(image_processor, _CachingMixin):
        image_processor.__class__ = image_processor.stock_class


@functools.cache
def _build_subclass(stock_class: type) -> type:
    resize_bases: tuple[type, ...] = ()
    if issubclass(stock_class, PilBackend):
        resize_bases = (_NativeResize,)
    elif issubclass(stock_class, TorchvisionBackend) and stock_class.__name__.startswith(
        _CHANNELS_LAST_PROCESSORS
    ):
        resize_bases = (_ChannelsLastResize,)
    namespace = {"stock_class": stock_class, "__module__": stock_class.__module__}
    return type(stock_class.__name__, (_CachingMixin, stock_class, *resize_bases), namespace)


def _create_instance(stock_class: type) -> Any:
    return object.__new__(_build_subclass(stock_class))


class _CachingMixin:
    stock_class: type

    def __call__(self, images: Any, *args: Any, **kwargs: Any) -> Any:
        process = functools.partial(super().__call__, images, *args, **kwargs)  # type: ignore[misc]
        if not _is_decoded(images):
            return process()
        settings = self.stock_class.__name__, repr(vars(self))
        return _get_cache(os.getpid()).get_or_compute((settings, images, args, kwargs), process)

    def __reduce__(self) -> tuple[Any, ...]:
        return _create_instance, (self.stock_class,), vars(self)


def _is_decoded(images: Any) -> bool:
    """A path or a URL does not identify the pixels, and a tensor may need its gradient."""
    if isinstance(images, list | tuple):
        return all(map(_is_decoded, images))
    return is_valid_image(images) and not getattr(images, "requires_grad", False)


class _ChannelsLastResize(TorchvisionBackend):
    """torch resizes interleaved channels twice as fast, so they stay interleaved until normalization.

    Our kernel would be no faster than that, and rounds as Pillow does, which torch does not.
    """

    def process_image(self, image: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            isinstance(image, Image)
            and image.mode == "RGB"
            and not (args or kwargs.get("device") or image.info.get("transparency"))
        ):
            pixels = np.empty((image.height, image.width, 3), np.uint8)
            for top, band in split_into_bands(image):  # `np.array(image)` would make three full copies.
                pixels[top : top + band.height] = np.asarray(band)
            return torch.from_numpy(pixels).permute(2, 0, 1)
        return super().process_image(image, *args, **kwargs)

    def rescale_and_normalize(self, images: Any, *args: Any, **kwargs: Any) -> Any:
        return super().rescale_and_normalize(images.contiguous(), *args, **kwargs)


class _NativeResize(PilBackend):
    """Our kernel is bit-identical to Pillow's."""

    def resize(self, image: np.ndarray, size: Any, resample: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_rgb = isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[:-2] == (3,)
        is_plain_resize = dict(size).keys() == {"height", "width"} and not (
            args or kwargs.get("reducing_gap")
        )
        if not (is_rgb and is_plain_resize and resample in RESIZE_FILTERS):
            return super().resize(image, size, resample, *args, **kwargs)
        pixels = torch.from_numpy(image.transpose(1, 2, 0).copy())
        boxes = torch.tensor([[0, 0, image.shape[2], image.shape[1]]], device="cpu")
        resized = crop_resize(pixels, boxes, (size.height, size.width), RESIZE_FILTERS[Resampling(resample)])
        return resized[0].numpy().transpose(2, 0, 1)
