"""Locates checkpoints without long waits for an unreachable hub, and disables their remote code."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants, model_info, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError
from transformers import dynamic_module_utils

_UPDATE_CHECK_TIMEOUT = 3  # seconds; applies if the model is already cached
_MAX_TIMEOUT = 24 * 86400  # seconds; the socket API takes a 32-bit count of milliseconds
_READ_SUFFIXES = (".safetensors", ".json", ".jinja", ".model", ".txt")  # the files that a load may read


def resolve_checkpoint(name: str) -> str:
    """Return the cached snapshot's directory if it is current or the hub is unreachable, else `name`.

    This makes one request. transformers would make one for each of a dozen files, and retry each for half a
    minute, some even under `local_files_only`.
    """
    if os.path.exists(name):
        return name
    # A larger value, which some hosts set to mean "no timeout", raises OverflowError on each new connection.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT)
    cached_directory = _find_cached_directory(name)
    try:
        info = model_info(
            name, timeout=_UPDATE_CHECK_TIMEOUT if cached_directory else constants.HF_HUB_ETAG_TIMEOUT
        )
    except HfHubHTTPError:
        return cached_directory or name  # Without a cached copy, the load reports the hub's error.
    except Exception as error:  # The exception types depend on the hub version's HTTP client.
        if cached_directory:
            return cached_directory
        raise OSError(
            "the hub cannot be reached, and it is not in the cache: connect once, or pass a directory"
        ) from error
    if cached_directory and Path(cached_directory).name == info.sha:
        files = [file.rfilename for file in info.siblings or () if "/" not in file.rfilename]
        required_files = [file for file in files if file.endswith(_READ_SUFFIXES)]
        has_weights = any(file.endswith(".safetensors") for file in required_files)
        if has_weights and all(Path(cached_directory, file).exists() for file in required_files):
            return cached_directory
    return name


def _find_cached_directory(name: str) -> str | None:
    configs = (try_to_load_from_cache(name, file) for file in ("config.json", "adapter_config.json"))
    return next((os.path.dirname(config) for config in configs if isinstance(config, str)), None)


def compute_checkpoint_key(name: str) -> str | None:
    """Return a key that changes with the weights or the config, or None for an adapter or a missing model.

    Hashing the weights would take as long as packing them. A file in the hub's cache is named by its hash.
    Any other file is identified by its size and timestamps, as in git's index.
    """
    directory = name if os.path.exists(name) else _find_cached_directory(name)
    if directory is None or Path(directory, "adapter_config.json").exists():
        return None
    patterns = ("config.json", "*.index.json", "*.safetensors", "*.bin")
    paths = sorted(path.resolve() for pattern in patterns for path in Path(directory).glob(pattern))
    stats = {str(path): path.stat() for path in paths if path.exists()}
    return repr([(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats.items()])


@contextmanager
def disable_remote_code_prompt() -> Iterator[None]:
    """AutoProcessor does not always forward `trust_remote_code`. With a timeout of 0, it refuses."""
    previous_timeout, dynamic_module_utils.TIME_OUT_REMOTE_CODE = dynamic_module_utils.TIME_OUT_REMOTE_CODE, 0
    try:
        yield
    finally:
        dynamic_module_utils.TIME_OUT_REMOTE_CODE = previous_timeout
