"""A round of the default mode: its proposals against a loop over cells, and its transfers on a fake GPU."""

import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vabs_fast
from tests.support.labelled_device import LabelledDevice
from tests.support.oracle import dense_attention
from tests.support.scenes import photo
from tests.support.verdicts import script_verdicts
from vabs_fast import Config, View
from vabs_fast.media import read_image
from vabs_fast.media.geometry import build_square_box, tile_box
from vabs_fast.ops import fuse_scores, precision
from vabs_fast.pipelines.steps.target_search import TargetSearches
from vabs_fast.scoring.crop_scorer import CropScorer
from vabs_fast.search import crop_node
from vabs_fast.search.proposers.attention import GPU_PROPOSALS_VARIABLE, compute_proposals

PICTURE = read_image(photo(900, 600))
CONFIG = Config(view_tokens=16, max_new_tokens=2)
ROUND_CASES = [(["van"], "1"), (["van", "dog", "tree"], "1"), (["van", "dog"], "0")]


def propose_reference(attention, view, side):
    """Return the action, box and weight of each proposal."""
    (rows, columns), (x0, y0, x1, y1) = attention.shape, view.box
    centres = {
        (row, column): (x0 + (column + 0.5) / columns * (x1 - x0), y0 + (row + 0.5) / rows * (y1 - y0))
        for row, column in np.ndindex(rows, columns)
    }
    remaining, proposals = {cell: float(attention[cell]) for cell in centres}, []

    def list_cells(box):
        return [cell for cell, (x, y) in centres.items() if box[0] <= x < box[2] and box[1] <= y < box[3]]

    while len(proposals) < 3 and any(remaining.values()):
        peak = max(remaining, key=remaining.get)
        neighbours = [cell for cell in centres if np.abs(np.subtract(cell, peak)).max() <= 1]
        centre = np.average(
            [centres[cell] for cell in neighbours], 0, [remaining[cell] for cell in neighbours]
        )
        box = build_square_box(centre, side, view.picture.box)
        cells = {peak, *list_cells(box)}
        proposals.append((f"peak {len(proposals) + 1}", box, sum(map(remaining.get, cells))))
        remaining |= dict.fromkeys(cells, 0)
    for number, box in enumerate(tile_box(view.box, side, side), 1):
        weight = sum(map(remaining.get, cells := list_cells(box)))
        if weight or not cells:
            proposals.append((f"part {number}", box, weight))
    return proposals


@given(
    seed=st.integers(0, 999),
    shape=st.tuples(st.integers(1, 12), st.integers(1, 12)),
    box=st.sampled_from([(0, 0, 900, 600), (611, 7, 900, 330), (40, 500, 777, 593)]),
    side=st.floats(60, 700),
    density=st.sampled_from([0.05, 1]),
)
def test_proposals_match_the_reference(device, seed, shape, box, side, density):
    values, thresholds = np.random.default_rng(seed).random((2, *shape), np.float32)
    attention, view = values * (thresholds < density), View.of(PICTURE)._replace(box=box)
    actual = compute_proposals(torch.tensor(attention, device=device), view, side).to_list()
    expected = propose_reference(attention, view, side)
    assert [each.action for each in actual] == [action for action, _, _ in expected]
    # The centroid of a single cell can be half-way between two pixels.
    np.testing.assert_allclose([each.box for each in actual], [box for _, box, _ in expected], atol=1)
    assert [each.weight for each in actual] == pytest.approx([weight for _, _, weight in expected])


class UploadCounter(LabelledDevice):
    """Also counts blocking uploads, but for image tiles, which a real GPU extracts itself."""

    blocking_upload_count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        output = super().__torch_function__(func, types, args, kwargs)
        if func.__name__ in ("to", "tensor", "as_tensor") and self.is_on_gpu(output):
            is_upload = not self.is_on_gpu(args[0]) and output.ndim < 3
            self.blocking_upload_count += is_upload and not (kwargs or {}).get("non_blocking")
        return output


def measure_rounds(monkeypatch, reasoner, targets, get_counters):
    """Ask about absent targets, and return the trace, and how much each round increases the counters."""
    increases = []

    def wrap(method):
        def run_round(*arguments):
            before = get_counters()
            result = method(*arguments)
            increases.append(tuple(np.subtract(get_counters(), before).tolist()))
            return result

        return run_round

    with monkeypatch.context() as patch:
        script_verdicts(patch, reasoner, is_seen=False)
        for name in ("score_roots", "score_next_batch"):
            patch.setattr(TargetSearches, name, wrap(getattr(TargetSearches, name)))
        reasoner.clear_cache()
        result = reasoner.ask(
            PICTURE, "Which? (A) red (B) blue", targets=targets, effort="high", config=CONFIG
        )
    assert len(increases) >= 2
    return result.trace, increases


@pytest.mark.parametrize(("targets", "gpu_proposals"), ROUND_CASES)
def test_round_synchronizes_once_and_matches_the_cpu(checkpoint, loaded, monkeypatch, targets, gpu_proposals):
    monkeypatch.setenv(GPU_PROPOSALS_VARIABLE, gpu_proposals)
    monkeypatch.setattr(CropScorer, "get_batch_size", lambda *_: 2)
    expected_trace, _ = measure_rounds(monkeypatch, loaded("qwen3_vl"), targets, list)
    directory, fusion_devices = checkpoint("qwen3_vl"), set()

    def record_fusion(prior, *arguments, **options):
        fusion_devices.add(prior.device.type)
        return fuse_scores(prior, *arguments, **options)

    monkeypatch.setattr(
        precision, "attend", dense_attention
    )  # Like the kernel, it reads nothing on the host.
    with UploadCounter(monkeypatch) as device:
        reasoner = vabs_fast.load(directory, device="cuda", dtype="float32")
        reasoner.score(PICTURE, "Red?")
        monkeypatch.setattr(crop_node, "fuse_scores", record_fusion)
        trace, increases = measure_rounds(
            monkeypatch, reasoner, targets, lambda: (device.waits, device.blocking_upload_count)
        )
    assert set(increases) == {(1, 0)}
    assert ("cuda" in fusion_devices) == (gpu_proposals == "1")
    assert [(node.path, node.state) for node in trace] == [(node.path, node.state) for node in expected_trace]
    assert [node.score for node in trace] == pytest.approx([node.score for node in expected_trace], abs=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("targets", "gpu_proposals"), ROUND_CASES)
def test_round_synchronizes_once_on_cuda(checkpoint, monkeypatch, targets, gpu_proposals):
    monkeypatch.setenv(GPU_PROPOSALS_VARIABLE, gpu_proposals)
    reasoner = vabs_fast.load(checkpoint("qwen3_vl"), device="cuda")
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")

        def count_synchronizations():
            return [sum("called a synchronizing" in str(record.message) for record in records)]

        torch.cuda.set_sync_debug_mode("warn")
        try:
            for _ in range(4):  # Compiling and recording synchronize too.
                _, increases = measure_rounds(monkeypatch, reasoner, targets, count_synchronizations)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert set(increases) == {(1,)}
