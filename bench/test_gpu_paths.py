"""Each alternative GPU path beside the path that it replaces, at Qwen3-VL-8B's sizes.

Ops are timed as CUDA graphs of `CALL_COUNT` calls, so launch overhead is excluded.
"""

import io

import pytest
import torch
from PIL import Image

import vabs_fast
from bench.test_accelerate import describe_image
from tests.support import scenes
from vabs_fast.backends.base import Prompt, SamplingParams, View
from vabs_fast.media import read_image
from vabs_fast.media.files import MediaFile
from vabs_fast.media.jpeg_gpu import GPU_JPEG_VARIABLE, read_gpu_picture
from vabs_fast.ops import cascade, float8, layers
from vabs_fast.ops.attention import attend_triton
from vabs_fast.ops.attention_selection import Workload, load_backend, run_trial
from vabs_fast.ops.dispatch import upload_all
from vabs_fast.ops.flash import FLASH_BACKENDS

CALL_COUNT = 10
# Each has a phase, and each segment's query count and key count.
ATTENTION_CASES = {
    "a 3.4-megapixel view": ("encoder", [(13160, 13160)]),
    "four small views": ("encoder", [(1024, 1024)] * 4),
    "a 3,300-token prefill": ("prefill", [(3300, 3300)]),
    "8 replies": ("decode", [(1, 3300)] * 8),
}

pytestmark = [pytest.mark.gpu, pytest.mark.benchmark(max_time=0.1)]
if not torch.cuda.is_available():
    pytest.skip("needs a CUDA device", allow_module_level=True)


@pytest.fixture
def time_graph(benchmark):
    @torch.inference_mode()
    def measure(group, call):
        call()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(CALL_COUNT):
                call()
        benchmark.group = f"{group}, {CALL_COUNT} calls"
        benchmark(lambda: (graph.replay(), torch.cuda.synchronize()))

    return measure


def build_workload(phase, device):
    heads = (16, 16, 72) if phase == "encoder" else (32, 8, 128)
    return Workload(phase, *heads, torch.bfloat16, torch.bfloat16, device)


def encode_jpeg(size, seed=0):
    scenes.photo(*size, seed).save(file := io.BytesIO(), "JPEG", quality=92)
    return file.getvalue()


@pytest.mark.parametrize("form", ["ours", *FLASH_BACKENDS])
@pytest.mark.parametrize("case", ATTENTION_CASES)
def test_attention_backend(time_graph, device, case, form):
    phase, lengths = ATTENTION_CASES[case]
    backend, workload = "triton" if form == "ours" else form, build_workload(phase, device)
    if failure := run_trial(backend, workload).failure:
        pytest.skip(failure)
    inputs = workload.build_inputs(lengths)
    time_graph(f"attention, {case}", lambda: load_backend(backend)(*inputs))


@pytest.mark.parametrize("form", ["ours", "no cascade"])
@pytest.mark.parametrize(("sequence_count", "query_count"), [(6, 1), (16, 1), (64, 1), (8, 16), (32, 16)])
def test_cascade_attention(time_graph, device, sequence_count, query_count, form):
    lengths = [(query_count, 3340)] * sequence_count
    q, k, v, segments = build_workload("decode", device).build_inputs(lengths)
    key_slots = segments.key_rows.view(sequence_count, -1)
    key_slots[:, :3300] = torch.arange(3300)
    if form == "ours":
        plan = cascade.plan_cascade(key_slots.cpu().numpy(), [query_count] * sequence_count, sequence_count)
        segments = segments._replace(cascade=cascade.Cascade(*upload_all(plan, device)))
    time_graph(f"cascade, {sequence_count} x {query_count} queries", lambda: attend_triton(q, k, v, segments))


@pytest.mark.parametrize("form", ["ours", "unfused"])
@pytest.mark.parametrize("op", ["norm", "gate"])
def test_fused_quantization(time_graph, device, op, form):
    if torch.cuda.get_device_capability(device) < (8, 9):
        pytest.skip("needs FP8 hardware")
    x = torch.randn(4096, 4096 if op == "norm" else 2 * 12288, dtype=torch.bfloat16, device=device)
    norm_arguments = x, x.clone(), x[0], None, 1e-6
    calls = {
        ("norm", "ours"): lambda: float8.add_norm_quantized(*norm_arguments),
        ("norm", "unfused"): lambda: float8.quantize_rows(layers.add_norm(*norm_arguments)[0]),
        ("gate", "ours"): lambda: float8.quantize_rows(x, "gate"),
        ("gate", "unfused"): lambda: float8.quantize_rows(layers.gate(*x.chunk(2, 1))),
    }
    time_graph(f"{op} to FP8", calls[op, form])


@pytest.mark.parametrize("form", ["ours", "Pillow"])
def test_jpeg_decoding(benchmark, monkeypatch, workload, device, form):
    benchmark.group, data = "a JPEG to pixels on the GPU, by nvJPEG", encode_jpeg(workload.image_size)
    monkeypatch.setenv(GPU_JPEG_VARIABLE, str(int(form == "ours")))

    def read_picture():
        return read_gpu_picture(Image.open(io.BytesIO(data)), MediaFile(data)) or read_image(data).to(device)

    benchmark.pedantic(read_picture, rounds=10, warmup_rounds=2)


@pytest.mark.parametrize("form", ["ours", "no cascade"])
def test_samples_of_one_prompt(benchmark, monkeypatch, reasoner, workload, form):
    benchmark.group = "32 samples of 32 tokens from one cached prompt"
    monkeypatch.setenv(cascade.CASCADE_VARIABLE, str(int(form == "ours")))
    prompts = [Prompt((View.of(scenes.photo(*workload.image_size), "native"), "Describe this."))] * 32
    params = [SamplingParams(32, temperature=1, seed=seed) for seed in range(32)]
    benchmark.pedantic(lambda: reasoner.backend.generate(prompts, params), rounds=3, warmup_rounds=2)


@pytest.mark.parametrize("form", ["stock", "ours"])
def test_accelerate_on_a_new_image(benchmark, parts, workload, form):
    """This is the last test, and `stock` is first, because `accelerate` patches `parts` in place."""
    benchmark.group = "accelerate, 16 tokens on a new image"
    pair = vabs_fast.accelerate(*parts) if form == "ours" else parts
    jpegs = iter([encode_jpeg(workload.image_size, seed) for seed in range(5)])

    @torch.inference_mode()
    def run_script():
        return describe_image(*pair, Image.open(io.BytesIO(next(jpegs)))).cpu()

    benchmark.pedantic(run_script, rounds=3, warmup_rounds=2)
