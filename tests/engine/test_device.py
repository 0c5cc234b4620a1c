"""GPU requirements, checked without a GPU: no hidden synchronization, safe graphs, bounded memory."""

import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import vabs_fast
from tests.support import checkpoints
from tests.support.oracle import Stock, dense_attention
from tests.support.scenes import photo
from tests.support.verdicts import script_verdicts
from vabs_fast import Config
from vabs_fast.backends.base import Prompt, SamplingParams, View
from vabs_fast.backends.local import LocalBackend
from vabs_fast.engine import batch as batch_plan
from vabs_fast.engine.cuda_graph import ARENA_BYTES, GraphCache
from vabs_fast.engine.engine import PrefixEngine
from vabs_fast.media import read_image
from vabs_fast.media.picture import DecodedPicture
from vabs_fast.models.registry import ARCHITECTURES
from vabs_fast.models.weights import Weights
from vabs_fast.ops import layers, precision
from vabs_fast.scoring.prompts import get_scoring_rule
from vabs_fast.search.driver import run_searches
from vabs_fast.search.zoom_task import ZoomTask

META = torch.device("meta")
SMALL = Config(depth=2, beam_width=1, view_tokens=8, max_new_tokens=6)


class MetaReadStub(TorchFunctionMode):
    """Answers each level's single read with the boxes of a beam of first children.

    Any other read of a meta tensor raises.
    """

    def __init__(self, size, width):
        super().__init__()
        self.beam, self.width, self.reads = torch.tensor([[0, 0, *size]]), width, 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.tolist and args[0].is_meta:
            self.reads += 1
            children = ZoomTask(None, "van", 0, 0.7).act(self.beam).children
            boxes, self.beam = torch.cat([self.beam, children]), children[: self.width]
            assert boxes.shape == args[0].shape
            return boxes.tolist()
        if func in (torch.tensor, torch.as_tensor):
            assert torch.device((kwargs or {}).get("device") or "cpu") != META, "a copy that would block"
        return func(*args, **(kwargs or {}))


class AllocationTracker(TorchDispatchMode):
    """Rejects blocking copies to the device, and tracks the bytes allocated on it."""

    def __init__(self):
        super().__init__()
        self.live = self.peak = 0
        self.known = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **(kwargs or {}))
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        results = [
            x.untyped_storage() for x in tree_leaves(output) if isinstance(x, torch.Tensor) and x.is_meta
        ]
        if results and any(x.is_cpu and x.ndim for x in inputs):
            assert (kwargs or {}).get("non_blocking") or any(a is True for a in args), f"{func} would block"
        self.known.update(x.untyped_storage() for x in inputs)
        for storage in results:
            if storage not in self.known:
                self.known.add(storage)
                self.count(storage.nbytes())
                weakref.finalize(storage, self.count, -storage.nbytes())
        return output

    def count(self, change):
        self.live += change
        self.peak = max(self.peak, self.live)


def search_on_meta(model, processor, size, config, cache_bytes):
    weights = Weights(precision.Precision(META, "bfloat16"), disposable=False)
    engine = PrefixEngine(model, processor, ARCHITECTURES[model.config.model_type], weights, cache_bytes)
    picture = DecodedPicture(torch.empty(size[1], size[0], 3, dtype=torch.uint8, device=META), b"")
    with (
        MetaReadStub(size, config.beam_width) as host,
        AllocationTracker() as tracker,
        torch.inference_mode(),
    ):
        task = ZoomTask(picture, "van", 0, 0.7, config.view_tokens, use_heuristic=True)
        levels = run_searches({"van": task}, LocalBackend(engine, "meta", ""), config, lambda *_: None)["van"]
    assert [level.kept.device for level in levels] == [META] * config.depth
    return host.reads, tracker.peak


@pytest.fixture
def attention_on_meta(monkeypatch):
    """The Triton kernel allocates only its output."""
    monkeypatch.setattr(precision, "attend", lambda q, k, v, segments: q.new_empty(q.shape))


@pytest.mark.parametrize("architecture", checkpoints.NATIVE_ARCHITECTURES)
@pytest.mark.parametrize("evidence", ["log_odds", "positive"])
def test_level_synchronizes_once(architecture, evidence, attention_on_meta):
    config = Config(depth=2, evidence=evidence, view_tokens=40)
    reads, _ = search_on_meta(*checkpoints.tiny(architecture), (900, 600), config, 1 << 24)
    assert reads == 2


def test_an_8b_model_searches_an_8k_image_in_24_gb(attention_on_meta):
    model, processor = checkpoints.qwen3_vl("8B", META, torch.bfloat16)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    free = 23 * 2**30 - weights  # a gigabyte goes to the driver and the libraries
    cache = int(0.6 * free)  # as `load` would choose
    _, peak = search_on_meta(model, processor, (7680, 4320), Config(depth=2), cache)
    assert weights > 17e9
    assert (
        2**28 < peak < free - cache - ARENA_BYTES - 7680 * 4320 * 3
    )  # peak counts the cached features a second time


def test_auto_uses_fewer_tokens_than_direct_when_first_crops_verify(monkeypatch):
    """With Qwen3-VL-8B's views. Fewer tokens in smaller views are fewer FLOPs in every layer."""
    model, processor = checkpoints.tiny("qwen3_vl")
    processor.image_processor = checkpoints.qwen3_vl("8B", META, torch.bfloat16)[1].image_processor
    monkeypatch.setattr(precision, "attend", lambda q, *_: q)  # Only the shapes matter here.
    reasoner, image = vabs_fast.load((model, processor)), photo(2250, 1500)
    script_verdicts(monkeypatch, reasoner, is_seen=True)
    auto, direct = (
        reasoner.ask(image, "What colour is the van? (A) red (B) blue", mode=m) for m in ("auto", "direct")
    )
    assert list(auto.boxes) == ["van"]
    assert auto.stats.tokens < 0.7 * direct.stats.tokens


class OpRecorder(TorchDispatchMode):
    """A fake CUDA graph: it replays the recorded ops on the recorded tensors, without Python code."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func not in (torch.ops.aten.lift_fresh.default, torch.ops.aten._local_scalar_dense.default)
        output = func(*args, **(kwargs or {}))
        self.steps.append((func, args, kwargs or {}, output))
        return output

    @classmethod
    def record(cls, run):
        with cls() as recorder:
            run()

        def replay():
            fresh = {}
            for func, args, kwargs, output in recorder.steps:
                args, kwargs = tree_map_only(torch.Tensor, lambda x: fresh.get(id(x), x), (args, kwargs))
                fresh.update(
                    zip(map(id, tree_leaves(output)), tree_leaves(func(*args, **kwargs)), strict=True)
                )

        return replay


def attend_with_padding(q, k, v, segments):
    """Like the kernel, return arbitrary values for queries that are in no segment."""
    starts, everything = segments.query_starts, segments.query_starts[-1:] * 0 + len(q)
    keys = torch.cat([segments.key_starts, segments.key_starts[-1:]])
    return dense_attention(
        q, k, v, segments._replace(query_starts=torch.cat([starts, everything]), key_starts=keys)
    )


@pytest.fixture
def recordable_ops(monkeypatch):
    """Only torch ops can be recorded. Padding is reduced, because dense attention computes it."""
    monkeypatch.setattr(precision, "attend", attend_with_padding)
    monkeypatch.setattr(layers, "takes_native", lambda *_: False)
    monkeypatch.setattr(batch_plan, "MIN_PADDED_KEY_COUNT", 64)


def run_search(reasoner, seed):
    result = reasoner.ask(photo(200, 150, seed), "What?", targets="van", mode="search", config=SMALL)
    return [result.answer, *(node.score for node in result.trace)]


def load_with_graphs(directory, graphs):
    reasoner = vabs_fast.load(directory, device="cpu", dtype="float32")
    reasoner.backend.engine.runner.graphs = reasoner.backend.engine.encoder._graphs = graphs
    return reasoner


@pytest.mark.parametrize(
    ("architecture", "limit"),
    [*((architecture, 24) for architecture in checkpoints.NATIVE_ARCHITECTURES), ("smolvlm", 2)],
)
def test_replayed_graphs_give_the_direct_results(loaded, checkpoint, recordable_ops, architecture, limit):
    expected = [pytest.approx(run_search(loaded(architecture), seed), abs=1e-4) for seed in range(3)]
    graphs = GraphCache(lambda: OpRecorder.record, limit)
    reasoner = load_with_graphs(checkpoint(architecture), graphs)
    assert [run_search(reasoner, seed) for seed in range(3)] == expected
    assert min(limit, 4) <= len(graphs.recorded) <= limit


def test_attention_maps_come_out_of_replayed_graphs(loaded, checkpoint, recordable_ops):
    reasoner = load_with_graphs(checkpoint("qwen3_vl"), graphs := GraphCache(lambda: OpRecorder.record))
    for seed in range(3):
        prompts = [Prompt((View.of(photo(100 + 20 * seed, 90, seed)), "Is there a red van?"))]
        call = prompts, [" red van"], [(1, 0), (3, 2)], get_scoring_rule(Config())
        expected = loaded("qwen3_vl").backend.score_with_attention(*call)
        torch.testing.assert_close(
            reasoner.backend.score_with_attention(*call), expected, atol=1e-4, rtol=1e-3
        )
    assert graphs.recorded


def test_decoding_128_steps_of_32_replies_records_at_most_four_graphs(checkpoint, monkeypatch):
    recordings = []

    def record(run):
        recordings.append(run)
        return run

    reasoner = load_with_graphs(checkpoint("smolvlm"), GraphCache(lambda: record))
    monkeypatch.setattr(precision, "attend", lambda q, *_: q)  # Only the shapes matter here.
    prompts = [Prompt((View.of(photo(300, 200), "native"), "What?"))] * 32
    unbounded_schema = '{"type": "string", "minLength": 4000}'
    generations = reasoner.backend.generate(
        prompts, [SamplingParams(128, temperature=1, seed=n, schema=unbounded_schema) for n in range(32)]
    )
    assert min(len(generation.token_ids) for generation in generations) >= 128
    assert 1 <= len(recordings) <= 4


def test_float16_does_not_overflow_in_the_last_qwen2_5_vision_layer():
    model, processor = checkpoints.tiny("qwen2_5_vl")
    mlp = model.model.visual.blocks[-1].mlp
    mlp.up_proj.weight *= 300
    mlp.down_proj.weight *= 1000
    peaks = []
    hook = mlp.register_forward_hook(lambda _, __, y: peaks.append(float(y.abs().max())))
    expected = Stock(model, processor).score(photo(112, 112), "Red?")
    hook.remove()
    assert peaks[0] > torch.finfo(torch.float16).max
    (score,) = vabs_fast.load((model, processor), dtype="float16").score(photo(112, 112), "Red?")
    assert score == pytest.approx(expected, abs=0.05)


def test_failed_capture_disables_graphs(loaded, checkpoint, caplog):
    def fail_capture(run):
        raise RuntimeError("operation not permitted when stream is capturing")

    reasoner = load_with_graphs(checkpoint("smolvlm"), GraphCache(lambda: fail_capture))
    for seed in range(3):
        assert run_search(reasoner, seed) == pytest.approx(run_search(loaded("smolvlm"), seed), abs=1e-4)
    assert caplog.text.count("CUDA graphs are disabled") == 1


def test_thread_runs_eagerly_before_it_captures():
    graphs, x = GraphCache(lambda: OpRecorder.record), torch.ones(3)
    graphs(3, torch.neg, x)
    with ThreadPoolExecutor(1) as other:
        other.submit(graphs, 3, torch.neg, x).result()
    assert len(graphs.recorded) == 0
    assert graphs(3, torch.neg, 2 * x).tolist() == [-2] * 3
    assert len(graphs.recorded) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", checkpoints.NATIVE_ARCHITECTURES)
def test_level_synchronizes_once_on_cuda(checkpoint, architecture):
    backend = vabs_fast.load(checkpoint(architecture), device="cuda").backend
    task = ZoomTask(read_image(photo(900, 600)).to(backend.device), "van", 3, 0.7)

    def search():
        backend.clear_cache()
        with torch.inference_mode():
            run_searches({"van": task}, backend, Config(), lambda *_: None)

    for _ in range(4):  # compiling and recording do wait
        search()
    with warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            search()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(wait.message) for wait in waits) == 3
