"""Resolves `Config.detector`, and keeps the loaded detectors of the process."""

import logging
import threading
from concurrent.futures import Future
from functools import partial

import torch
from cachetools import TTLCache

from vabs_fast.detectors.base import ObjectDetector
from vabs_fast.errors import InputError
from vabs_fast.ops.precision import Precision
from vabs_fast.utils.cancellation import start_daemon_thread, wait_for_result

log = logging.getLogger(__name__)

DEFAULT_DETECTOR = "google/owlvit-base-patch32"
_RETRY_SECONDS = 600  # after a failure to load the default

_detectors: dict[tuple[str, torch.device], Future[ObjectDetector]] = {}
_default_failures: TTLCache[torch.device, bool] = TTLCache(16, _RETRY_SECONDS)
_lock = threading.Lock()


def get_detector(name: str, device: torch.device) -> ObjectDetector | None:
    """Load the detector on first use. For "auto", return None if the default cannot be loaded.

    A timeout or a latency budget interrupts only the wait, so the load is complete for a later call.
    """
    with _lock:
        if name == "auto" and device in _default_failures:
            return None
        if not (load := _detectors.get((name, device))) or (load.done() and load.exception()):
            load = _detectors[name, device] = start_daemon_thread(partial(_load, name, device))
    try:
        return wait_for_result(load)
    except InputError as error:
        if name != "auto":
            raise
        with _lock:
            _default_failures[device] = True
        log.warning(
            'Searching without a detector, which is less accurate. Set detector to a directory or "none": %s',
            error,
        )
        return None


def clear_detector_caches() -> None:
    for load in list(_detectors.values()):
        if load.done() and not load.exception():
            load.result().clear_cache()


def _load(name: str, device: torch.device) -> ObjectDetector:
    from huggingface_hub import constants, try_to_load_from_cache

    from vabs_fast.detectors.loader import load_detector  # transformers takes seconds to import

    if name == "auto":
        name = DEFAULT_DETECTOR
        if not (constants.HF_HUB_OFFLINE or try_to_load_from_cache(name, "model.safetensors")):
            log.warning('Downloading the detector %s (0.6 GB), once. detector="none" skips it.', name)
    return load_detector(name, Precision.choose(device))
