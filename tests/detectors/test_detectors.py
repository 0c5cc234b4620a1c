import threading

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from transformers import AutoModelForZeroShotObjectDetection, AutoProcessor

from tests.support.detectors import save_detector
from tests.support.scenes import photo
from vabs_fast import InputError
from vabs_fast.detectors import registry
from vabs_fast.detectors.loader import load_detector
from vabs_fast.media import read_image
from vabs_fast.ops.precision import Precision
from vabs_fast.utils.deadline import Deadline

CPU = torch.device("cpu")


@pytest.fixture(scope="module", params=["OwlViT", "Owlv2"])
def owl_directory(request, tmp_path_factory):
    return save_detector(request.param, tmp_path_factory.mktemp("detector"))


@pytest.fixture(autouse=True)
def isolate_registry(monkeypatch):
    monkeypatch.setattr(registry, "_detectors", {})
    monkeypatch.setattr(registry, "_default_failures", {})


@torch.no_grad()
def run_stock(directory, image, text):
    """Return the boxes, as fractions of the image, and the logits."""
    processor = AutoProcessor.from_pretrained(directory)
    model = AutoModelForZeroShotObjectDetection.from_pretrained(directory)
    outputs = model(**processor(images=image, text=[[text]], return_tensors="pt"))
    (result,) = processor.post_process_grounded_object_detection(
        outputs, threshold=0.0, target_sizes=[image.size[::-1]]
    )
    return result["boxes"].numpy() / (image.size * 2), result["scores"].logit(1e-6).numpy()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), (None, 0.15)])
def test_owl_equals_stock(owl_directory, dtype, tolerance, device):
    # Each size needs no resizing for its architecture. OWLv2 pads its image.
    detector = load_detector(owl_directory, Precision.choose(device, dtype))
    picture = read_image(image := photo(*detector._get_input_size((0, 0, 64, 40))))
    output = detector.detect_objects(picture, picture.box, "van")
    for actual, expected in zip(output[:2], run_stock(owl_directory, image, "a photo of a van"), strict=True):
        np.testing.assert_allclose(actual, expected, atol=tolerance)


def test_tile_keeps_patches_of_highest_variance(owl_directory):
    detector = load_detector(owl_directory, Precision.choose(CPU))
    pixels = torch.zeros(3, 64, 64)
    pixels[:, 32:] = torch.randn(3, 32, 64)
    tokens, indices = detector._embed_patches(pixels, 0.5)
    assert indices.tolist() == list(range(32, 64))
    torch.testing.assert_close(tokens, detector._embed_patches(pixels, 1)[0][[0, *range(33, 65)]])


def test_features_are_cached_by_content(owl_directory, monkeypatch):
    detector, regions = load_detector(owl_directory, Precision.choose(CPU)), []
    encode_region = detector.encode_region
    monkeypatch.setattr(detector, "encode_region", lambda *key: regions.append(key[1]) or encode_region(*key))
    whole, tile = (0, 0, 90, 70), (10, 10, 50, 50)
    van, dog, _ = (
        detector.detect_objects(read_image(photo(90, 70)), region, phrase)
        for region, phrase in [(whole, "van"), (whole, "dog"), (tile, "dog")]
    )
    assert regions == [whole, tile]
    assert not np.allclose(van.logits, dog.logits)
    detector.clear_cache()
    detector.detect_objects(read_image(photo(90, 70)), whole, "van")
    assert regions == [whole, tile, whole]


def test_phrase_beyond_text_length_is_not_accepted(owl_directory):
    detector = load_detector(owl_directory, Precision.choose(CPU))
    assert detector.accepts_phrase("x" * 10)
    assert not detector.accepts_phrase("x" * 11)
    assert not detector.accepts_phrase("<|endoftext|>")  # It stays text, which has 13 tokens.


def test_generic_detector_equals_stock_on_crop(tmp_path):
    directory, image, region = save_detector("GroundingDino", tmp_path), photo(200, 120), (40, 20, 160, 100)
    detector = registry.get_detector(directory, CPU)
    assert detector.accepts_phrase("red disc")
    output = detector.detect_objects(read_image(image), region, "red disc")
    boxes, logits = run_stock(directory, image.crop(region), "red disc")
    assert len(output.boxes)
    np.testing.assert_allclose(output.boxes, boxes[logits > np.log(0.02 / 0.98)], atol=1e-4)
    assert registry.get_detector(directory, CPU) is detector


def test_named_detector_that_cannot_load_is_an_error(tmp_path, checkpoint):
    for name in (tmp_path / "missing", tmp_path, checkpoint("smolvlm")):
        with pytest.raises(InputError, match="cannot load"):
            registry.get_detector(str(name), CPU)


def test_offline_default_warns_once_and_downloads_nothing(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: pytest.fail("a host name was resolved"))
    assert [registry.get_detector("auto", CPU) for _ in range(2)] == [None, None]
    (message,) = caplog.messages
    assert "without a detector" in message


def test_a_load_outlives_an_interrupted_wait(monkeypatch):
    release, names = threading.Event(), []
    monkeypatch.setattr(
        registry, "_load", lambda name, device: (names.append(name), release.wait(), name)[-1]
    )
    assert Deadline(0).run(lambda: registry.get_detector("slow", CPU)) is None
    release.set()
    assert (registry.get_detector("slow", CPU), names) == ("slow", ["slow"])
