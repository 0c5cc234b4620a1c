"""Layers from the disk cache must equal freshly packed layers."""

import os
import shutil

import pytest
from safetensors.torch import load_file, save_file

import vabs_fast
from tests.support.scenes import photo
from vabs_fast import _native
from vabs_fast.utils.filesystem import evict_oldest_files, get_cache_directory, write_atomically

pytestmark = pytest.mark.skipif(not _native.HAS_INT16, reason="needs a CPU with AVX2")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def pack_calls(monkeypatch):
    calls, pack = [], _native.integer_pack
    monkeypatch.setattr(_native, "integer_pack", lambda *args: calls.append(1) or pack(*args))
    return calls


def load_and_score(directory):
    return vabs_fast.load(directory, device="cpu", dtype="int16").score(photo(160, 128), "Red?")


@pytest.mark.parametrize("architecture", ["smolvlm", "internvl"])
def test_a_second_load_packs_nothing_and_scores_the_same(checkpoint, pack_calls, architecture):
    first = load_and_score(checkpoint(architecture))
    assert pack_calls
    pack_calls.clear()
    assert (load_and_score(checkpoint(architecture)), pack_calls) == (first, [])


def test_changed_weight_is_detected_despite_equal_size_and_mtime(checkpoint, tmp_path):
    directory = shutil.copytree(checkpoint("smolvlm"), tmp_path / "model")
    first, file = load_and_score(directory), directory / "model.safetensors"
    before, tensors = file.stat(), {name: tensor.clone() for name, tensor in load_file(file).items()}
    next(tensor for name, tensor in tensors.items() if "down_proj" in name)[0, 0] += 5
    save_file(tensors, file, {"format": "pt"})
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size
    assert load_and_score(directory) != first


@pytest.mark.parametrize("position", [0, 0.01, 0.3, 0.6, 0.999, 1])
def test_file_with_one_flipped_bit_is_rebuilt(checkpoint, pack_calls, position):
    expected = load_and_score(checkpoint("smolvlm"))
    (file,) = get_cache_directory("packed").iterdir()
    content = bytearray(file.read_bytes())
    content[int(position * (len(content) - 1))] ^= 1
    file.write_bytes(content)
    for is_rebuilt in (True, False):
        pack_calls.clear()
        assert (load_and_score(checkpoint("smolvlm")), bool(pack_calls)) == (expected, is_rebuilt)


@pytest.mark.parametrize("kept", [0, 0.5])
def test_truncated_file_is_rebuilt(checkpoint, kept):
    first = load_and_score(checkpoint("smolvlm"))
    (file,) = get_cache_directory("packed").iterdir()
    size = file.stat().st_size
    os.truncate(file, int(size * kept))
    assert load_and_score(checkpoint("smolvlm")) == first
    assert file.stat().st_size == pytest.approx(size, rel=0.01)


def test_a_cache_that_cannot_be_written_is_no_error(checkpoint, loaded, tmp_path):
    (tmp_path / "cache").write_text("A file stands where the directory would.")
    expected = loaded("smolvlm").score(photo(160, 128), "Red?")
    assert load_and_score(checkpoint("smolvlm")) == pytest.approx(expected, abs=0.005)


def test_eviction_keeps_the_newest_files_that_fit(tmp_path):
    for age, name in enumerate("cab"):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (100 - age, 100 - age))
    evict_oldest_files(tmp_path, 25)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "c"]


def test_a_failed_write_leaves_nothing(tmp_path):
    def write_partially(temporary_path):
        temporary_path.write_text("half")
        raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        write_atomically(tmp_path / "file", write_partially)
    assert not list(tmp_path.iterdir())
