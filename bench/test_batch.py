"""What `vabs batch` adds to the model's own time and memory, on 200 photos of six megapixels."""

import io
import threading
import time

import psutil

from tests.support.scenes import photo
from tests.support.scripted import AttentionBackend, build_reasoner
from vabs_fast.batch.rows import read_directory_rows
from vabs_fast.batch.runner import run_batch
from vabs_fast.evaluate import worker
from vabs_fast.parsing.question import Question

PHOTO_COUNT, SECONDS_PER_PHOTO = 200, 0.4


class FixedLatencyBackend(AttentionBackend):
    """Like a GPU, it serves one call at a time, takes a fixed time, and leaves the CPU free."""

    def __init__(self):
        super().__init__({})
        self.lock, self.busy, self.memory = threading.Lock(), 0.0, []

    def generate(self, prompts, sampling_params):
        with self.lock:
            started = time.perf_counter()
            time.sleep(SECONDS_PER_PHOTO)
            self.busy += time.perf_counter() - started
            self.memory.append(psutil.Process().memory_info().rss >> 20)
        return super().generate(prompts, sampling_params)

    def can_read(self, prompt):
        return True  # The base class would keep each prompt, and with it the photo.


def test_a_batch_keeps_the_model_busy_in_flat_memory(tmp_path, monkeypatch):
    photo(3000, 2000).save(jpeg := io.BytesIO(), "JPEG", quality=90)
    (directory := tmp_path / "photos").mkdir()
    for number in range(PHOTO_COUNT):
        (directory / f"{number:03}.jpg").write_bytes(jpeg.getvalue())
    model = FixedLatencyBackend()
    monkeypatch.setattr(worker, "load", lambda *_, **__: build_reasoner(model))

    started = time.perf_counter()
    rows = read_directory_rows(directory, Question("What is in this image?"))
    lines, _ = run_batch(rows, worker.Method(concurrency=4), tmp_path / "answers.xlsx")
    seconds = time.perf_counter() - started

    early, late = max(model.memory[: PHOTO_COUNT // 4]), max(model.memory)
    print(f"\n{seconds:.1f} s, of which the model took {model.busy:.1f} s")
    print(f"peak memory {early} MB after {PHOTO_COUNT // 4} photos, and {late} MB after {PHOTO_COUNT}")
    assert [line["error"] for line in lines] == [None] * PHOTO_COUNT
    assert seconds <= 1.05 * model.busy
    assert late <= 1.1 * early
