import functools
import gc
from uuid import uuid4

import pytest
import torch
from huggingface_hub import constants
from hypothesis import settings
from hypothesis.internal.conjecture import providers
from transformers import AutoImageProcessor, AutoModelForImageTextToText, AutoProcessor

import vabs_fast
from tests.support import checkpoints
from tests.support.oracle import Stock
from vabs_fast.ocr import clear_text_cache

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
# Hypothesis also draws the constants of imported modules, so its examples would depend on earlier tests.
providers._get_local_constants = lambda: providers._local_constants


def pytest_collection_finish():
    """Each full garbage collection would otherwise traverse all the objects of torch and transformers."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Triton's bindings would report frozen objects as leaks.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def isolate_cache(tmp_path_factory):
    """Tests neither read nor leave profiles in the user's directories. Hub models stay where they are."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        yield


@pytest.fixture(autouse=True)
def isolate_data_directory(tmp_path_factory):
    """A profile in the data directory would override those of later tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.getbasetemp() / f"data-{uuid4().hex}"))
        yield


@pytest.fixture(autouse=True)
def reset_global_state():
    """Which tests precede another differs between runs of pytest-xdist."""
    torch.default_generator.manual_seed(0)
    clear_text_cache()  # Cached text changes which steps a latency budget interrupts.


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    # By default cuDNN rounds float32 convolutions to 10 bits, which the CPU's oracle does not.
    torch.backends.cudnn.allow_tf32 = False
    return torch.device(request.param)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The directory of a family's tiny random checkpoint."""

    @functools.cache
    def save(family):
        directory = tmp_path_factory.mktemp(family)
        for part in checkpoints.tiny(family):
            part.save_pretrained(directory)
        return directory

    return save


@pytest.fixture(scope="session")
def stock(checkpoint):
    """The oracle on that checkpoint, with Pillow doing the processor's resizing."""

    @functools.cache
    def parts(family):
        directory = checkpoint(family)
        processor = AutoProcessor.from_pretrained(directory)
        processor.image_processor = AutoImageProcessor.from_pretrained(directory, backend="pil")
        return AutoModelForImageTextToText.from_pretrained(directory), processor

    return lambda family, *args, **settings: Stock(*parts(family), *args, **settings)


@pytest.fixture(scope="session")
def loaded(checkpoint):
    """Ours on that checkpoint, in float32, with empty caches."""

    @functools.cache
    def load(family, device):
        return vabs_fast.load(checkpoint(family), device=device, dtype="float32")

    def fresh(family, device="cpu"):
        reasoner = load(family, str(device))
        reasoner.clear_cache()
        return reasoner

    return fresh
