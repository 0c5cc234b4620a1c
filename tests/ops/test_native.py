"""The C++ kernels on odd shapes and strides. `make test-sanitized` runs these under ASan and UBSan."""

import math
import os
from contextlib import contextmanager
from itertools import accumulate
from unittest import mock

import PIL
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vabs_fast import _native
from vabs_fast.ops import image as ops
from vabs_fast.ops import layers
from vabs_fast.ops.attention import Segments, attend_int8, attend_int16, attend_plain
from vabs_fast.ops.linear import Int8Linear, Int16Linear, Linear

EXAMPLES = int(os.environ.get("VABS_EXAMPLES", 60))
seeded = settings(derandomize=True, deadline=None, max_examples=EXAMPLES, database=None)
every_path = pytest.mark.parametrize("path", _native.image_paths())
needs_int16 = pytest.mark.skipif(not _native.HAS_INT16, reason="needs a CPU with AVX2")
needs_int8 = pytest.mark.skipif(not _native.HAS_INT8, reason="needs a CPU with AVX2")

NORMALISE = {"mean": (0.4, 0.5, 0.6), "std": (1, 2, 3)}
THREADS = st.sampled_from([1, 2, 5])


def sizes(most):
    """Often beside a multiple of a vector's or a tile's width."""
    edges = [n + step for n in (4, 12, 16, 32, 64, 96, 128, 256, 1024) for step in (-1, 0, 1)]
    return st.integers(1, most) | st.sampled_from([n for n in (1, 2, *edges) if n <= most])


@contextmanager
def on(threads, path=""):
    """The kernels are told of so many threads, and torch's own work is left as it is."""
    told = mock.patch("torch.get_num_threads", return_value=threads)
    with told, mock.patch.dict(os.environ, VABS_IMAGE_PATH=path):
        yield


@st.composite
def tensors(draw, *shape, dtype=torch.float32):
    """In any layout. The last element ends its allocation, so that a sanitizer sees one step too far."""
    strides = list(torch.empty(shape, device="meta").stride())
    layout = draw(st.sampled_from(["dense", "padded", "broadcast", "spaced", "reversed"]))
    if layout == "padded":
        strides[0] += draw(st.integers(1, 70))
    elif layout == "broadcast":
        strides[0] = 0
    elif layout == "spaced":
        strides = [2 * stride for stride in strides]
    elif layout == "reversed":
        strides = torch.empty(shape[::-1], device="meta").stride()[::-1]
    offset = draw(st.sampled_from([0, 1, 3]))
    length = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    values = torch.randn(length, generator=generator)
    if dtype == torch.uint8:  # much black and white, so that the filters overshoot
        values = (128 + 256 * values).clamp(0, 255).byte()
    return values.as_strided(shape, strides, offset)


@st.composite
def images(draw):
    slivers = st.tuples(sizes(1100), sizes(6)).flatmap(st.permutations)
    return draw(tensors(*draw(st.tuples(sizes(130), sizes(130)) | slivers), 3, dtype=torch.uint8))


@st.composite
def scenes(draw):
    """An image, and boxes that often touch its edges and share their columns or rows."""
    image = draw(images())

    def spans(length):
        ends = st.lists(st.integers(0, length), min_size=2, max_size=2, unique=True).map(sorted)
        return st.sampled_from([[0, length], [length - 1, length], draw(ends), draw(ends)])

    pairs = draw(st.lists(st.tuples(spans(image.shape[1]), spans(len(image))), min_size=1, max_size=5))
    return image, torch.tensor([(x0, y0, x1, y1) for (x0, x1), (y0, y1) in pairs])


FILTERS = st.sampled_from(["bicubic", "lanczos"])


@every_path
@seeded
@given(scenes(), st.tuples(sizes(70), sizes(70)), FILTERS, THREADS)
def test_crop_resize(path, scene, size, filter, threads):
    with on(threads, path):
        views = ops.crop_resize(*scene, size, filter)
    assert torch.equal(views, ops.crop_resize_plain(*scene, size, filter))


@every_path
@seeded
@given(
    scenes(),
    st.tuples(sizes(20), st.integers(1, 3), st.integers(1, 2), st.integers(1, 3)),
    FILTERS,
    st.sampled_from([torch.float32, torch.bfloat16]),
    THREADS,
)
def test_crop_patches(path, scene, layout, filter, dtype, threads):
    patch, merge, *blocks = layout
    size = [count * patch * merge for count in blocks]
    options = {"patch": patch, "merge": merge, "filter": filter, "dtype": dtype, **NORMALISE}
    with on(threads, path):
        patches = ops.crop_patches(*scene, size, **options)
    assert torch.equal(patches, ops.crop_patches_plain(*scene, size, **options))


@every_path
@seeded
@given(images(), st.data(), THREADS)
def test_rearrange(path, image, data, threads):
    grid = [data.draw(st.integers(1, min(side, 6))) for side in image.shape[:2]]
    pieces = math.prod(grid)
    repeats = st.lists(st.integers(0, pieces - 1), min_size=pieces, max_size=pieces)
    orders = torch.tensor(
        data.draw(st.lists(st.permutations(range(pieces)) | repeats, min_size=1, max_size=3))
    )
    with on(threads, path):
        results = ops.rearrange(image, orders, grid)
    assert torch.equal(results, ops.rearrange_plain(image, orders, grid))


WILD = st.integers(-3, 40) | st.integers(-(2**63), 2**63 - 1) | st.sampled_from([-(2**63), 2**63 - 1])


@every_path
@seeded
@given(images(), st.tuples(WILD, WILD, WILD, WILD))
def test_unchecked_boxes_and_pieces_are_clamped(path, image, numbers):
    """As those on a GPU are: the wrappers refuse them on a CPU, so this calls the extension itself."""
    image, wild, (height, width, _) = image.contiguous(), torch.tensor([numbers]), image.shape
    source, launch = _native.Image(image.data_ptr(), height, width, 3 * width), _native.Launch(path, 1, 0, 0)
    out = image.new_empty(1, 5, 7, 3)
    views, order = _native.Views(out.data_ptr(), 5, 7, 1, 1, 1), ops._pass_order(PIL.__version__)
    job = _native.Resize(source, wild.data_ptr(), 1, _native.Filter.bicubic, order, views, 0)
    workspace = image.new_empty(job.workspace_bytes(launch))
    job.run(workspace.data_ptr(), launch)
    sides = torch.tensor([width, height])
    near = wild[:, :2].clamp(0 * sides, sides - 1)
    box = torch.cat([near, wild[:, 2:].clamp(near + 1, sides)], 1)
    assert torch.equal(out, ops.crop_resize_plain(image, box, (5, 7)))

    grid, out = (min(height, 2), min(width, 2)), torch.empty_like(image)[None].contiguous()
    pieces = wild[:, : math.prod(grid)].clone()
    _native.Rearrange(source, pieces.data_ptr(), 1, *grid, out.data_ptr()).run(launch)
    assert torch.equal(out, ops.rearrange_plain(image, pieces.clamp(0, math.prod(grid) - 1), grid))


@pytest.mark.parametrize(
    ("kind", "tolerance"),
    [pytest.param(Int16Linear, 2e-3, marks=needs_int16), pytest.param(Int8Linear, 0.1, marks=needs_int8)],
)
@seeded
@given(st.data(), sizes(130), sizes(1100), sizes(70), st.sampled_from(["none", "gelu", "gate"]), THREADS)
def test_integer_linear(kind, tolerance, data, rows, inputs, outputs, activation, threads):
    outputs *= 2 if activation == "gate" else 1
    x, weight = data.draw(tensors(rows, inputs)), data.draw(tensors(outputs, inputs)) / inputs**0.5
    bias, parts = data.draw(st.none() | tensors(outputs)), weight.split(data.draw(sizes(70)))
    with on(threads):
        result = kind.stacked(parts, bias, activation)(x)
    exact = Linear(weight, bias, activation)(x)
    torch.testing.assert_close(result, exact, rtol=0, atol=tolerance * (3 + exact.abs().max()))


@pytest.mark.parametrize(
    ("op", "tolerance"),
    [pytest.param(attend_int16, 5e-3, marks=needs_int16), pytest.param(attend_int8, 0.1, marks=needs_int8)],
)
@seeded
@given(
    st.data(),
    st.lists(st.tuples(st.just(0) | sizes(40), st.just(0) | sizes(70)), max_size=3),
    st.tuples(st.integers(1, 3), st.integers(1, 4), sizes(130)),
    st.booleans(),
    THREADS,
)
def test_integer_attention(op, tolerance, data, lengths, heads, causal, threads):
    lengths.append((data.draw(sizes(13)), 0))  # new tokens, and cached ones
    (shared, group, dim), counts = heads, ([n for n, _ in lengths], [n + cached for n, cached in lengths])
    starts = [torch.tensor([0, *accumulate(each)], dtype=torch.int32) for each in counts]
    keys, pool = sum(counts[1]), data.draw(st.none() | sizes(40))
    rows = pool and torch.randint(pool, (keys,), generator=torch.Generator().manual_seed(0))
    q = data.draw(tensors(sum(counts[0]), shared * group, dim))
    k, v = (data.draw(tensors(pool or keys, shared, dim)) for _ in "kv")
    segments = Segments(*starts, max(counts[0]), rows, causal)
    with on(threads):
        result = op(q, k, v, segments)
    torch.testing.assert_close(result, attend_plain(q, k, v, segments), rtol=0, atol=tolerance)


@seeded
@given(st.data(), sizes(70), sizes(1100), THREADS)
def test_add_norm(data, rows, width, threads):
    x, residual = data.draw(tensors(rows, width)), data.draw(st.none() | tensors(rows, width))
    arguments = x, residual, data.draw(tensors(width)), data.draw(st.none() | tensors(width)), 0.1
    with on(threads):
        results = layers.add_norm(*arguments)
    torch.testing.assert_close(results, layers.add_norm_plain(*arguments), rtol=1e-4, atol=1e-4)


@seeded
@given(st.data(), sizes(130), sizes(5), sizes(70), THREADS)
def test_rotate(data, tokens, heads, half, threads):
    x, cos, sin = (data.draw(tensors(tokens, *rest)) for rest in ((heads, 2 * half), [half], [half]))
    arguments = x, cos, sin, data.draw(st.none() | tensors(2 * half))
    with on(threads):
        result = layers.rotate(*arguments)
    torch.testing.assert_close(result, layers.rotate_plain(*arguments), rtol=1e-4, atol=1e-4)
