import ctypes
import mmap

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vabs_fast import _native
from vabs_fast.ops.image import crop_patches, crop_resize, image_path, rearrange
from vabs_fast.ops.image_plain import crop_patches_plain, crop_resize_plain, rearrange_plain

FILTERS = ["bicubic", "lanczos"]
NORMALISE = {"mean": (0.48, 0.46, 0.41), "std": (0.27, 0.26, 0.28)}


@pytest.fixture(scope="class", params=[*_native.image_paths(), pytest.param("cuda", marks=pytest.mark.gpu)])
def on(request):
    """The CPU with each of its paths forced in turn, then the GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VABS_IMAGE_PATH", request.param)
        yield torch.device("cuda" if request.param == "cuda" else "cpu")


def noise(height, width, seed=0):
    """A third each of black and white, so that the filters overshoot at both ends."""
    generator = torch.Generator().manual_seed(seed)
    return (
        torch.randint(-256, 512, (height, width, 3), generator=generator, dtype=torch.int16)
        .clamp(0, 255)
        .byte()
    )


def corners(x0, y0, x1, y1):
    width, height = int(0.7 * (x1 - x0)), int(0.7 * (y1 - y0))
    return [(x, y, x + width, y + height) for y in (y0, y1 - height) for x in (x0, x1 - width)]


def assert_same(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0)


@st.composite
def scenes(draw):
    """An image, and boxes that often share their columns or rows."""
    height, width = draw(st.integers(1, 150)), draw(st.integers(1, 150))

    def spans(length):
        ends = st.lists(st.integers(0, length), min_size=2, max_size=2, unique=True).map(sorted)
        return st.sampled_from([[0, length], *draw(st.lists(ends, min_size=2, max_size=2))])

    pairs = draw(st.lists(st.tuples(spans(width), spans(height)), min_size=1, max_size=6))
    boxes = torch.tensor([(x0, y0, x1, y1) for (x0, x1), (y0, y1) in pairs])
    return noise(height, width, draw(st.integers(0, 99))), boxes


class TestEveryPath:
    @given(scenes(), st.tuples(st.integers(1, 70), st.integers(1, 70)), st.sampled_from(FILTERS))
    def test_crop_resize_equals_pillow(self, on, scene, size, filter):
        image, boxes = scene
        views = crop_resize(image.to(on), boxes.to(on), size, filter)
        assert views.device.type == on.type
        assert_same(views, crop_resize_plain(image, boxes, size, filter))

    @given(
        scenes(),
        st.sampled_from([1, 3, 8, 14, 16, 19]),
        st.integers(1, 3),
        st.tuples(st.integers(1, 3), st.integers(1, 3)),
        st.sampled_from(FILTERS),
        st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    )
    def test_crop_patches_equals_plain(self, on, scene, patch, merge, blocks, filter, dtype):
        image, boxes = scene
        size = [count * patch * merge for count in blocks]
        options = {"patch": patch, "merge": merge, "filter": filter, "dtype": dtype, **NORMALISE}
        patches = crop_patches(image.to(on), boxes.to(on), size, **options)
        assert_same(patches, crop_patches_plain(image, boxes, size, **options))

    @given(st.data(), st.integers(1, 4), st.integers(1, 4), st.sampled_from([4, 7, 16, 37, 192, 400]))
    def test_rearrange_equals_plain(self, on, data, rows, columns, width):
        image = noise(data.draw(st.integers(4, 90)), width)
        orders = torch.tensor(
            data.draw(st.lists(st.permutations(range(rows * columns)), min_size=1, max_size=3))
        )
        results = rearrange(image.to(on), orders.to(on), (rows, columns))
        assert_same(results, rearrange_plain(image, orders, (rows, columns)))

    @pytest.mark.parametrize("filter", FILTERS)
    @pytest.mark.parametrize(("height", "width"), [(601, 1403), (1403, 601)])
    def test_a_search_level(self, on, height, width, filter):
        image = noise(height, width)
        boxes = torch.tensor([box for parent in corners(0, 0, width, height)[1:] for box in corners(*parent)])
        views = crop_resize(image.to(on), boxes.to(on), (64, 64), filter)
        assert_same(views, crop_resize_plain(image, boxes, (64, 64), filter))

    @pytest.mark.parametrize(
        ("shape", "size"),
        [
            ((1, 1), (40, 40)),
            ((900, 1100), (1, 1)),
            ((3, 5000), (7, 2)),
            ((5000, 3), (2, 7)),
            ((300, 3), (20, 9)),
            ((301, 3), (20, 9)),
            ((50, 30), (10, 10)),
            ((51, 30), (10, 10)),
            ((33, 47), (33, 47)),
        ],
        ids=str,
    )
    def test_extreme_scales_and_either_side_of_a_change_in_pass_order(self, on, shape, size):
        image, boxes = noise(*shape), torch.tensor([[0, 0, shape[1], shape[0]]])
        views = crop_resize(image.to(on), boxes.to(on), size, "lanczos")
        assert_same(views, crop_resize_plain(image, boxes, size, "lanczos"))

    def test_more_boxes_than_one_launch_takes(self, on):
        image, boxes = (
            noise(90, 90),
            torch.tensor([(i, i // 2, i + 9 + i % 7, 89 - i // 3) for i in range(70)]),
        )
        patches = crop_patches(image.to(on), boxes.to(on), (8, 12), patch=4, **NORMALISE)
        assert_same(patches, crop_patches_plain(image, boxes, (8, 12), patch=4, **NORMALISE))

    @pytest.mark.parametrize(
        "view",
        [
            lambda image: image[5:, 7:-3],
            lambda image: image[::2, ::2],
            lambda image: image.transpose(0, 1),
            lambda image: image.permute(2, 0, 1).contiguous().permute(1, 2, 0),
            lambda image: image[:1].expand(40, -1, -1),
        ],
        ids=["window", "strided", "transposed", "planar", "broadcast"],
    )
    def test_images_need_not_be_contiguous(self, on, view):
        image = view(noise(80, 90).to(on))
        boxes, order = torch.tensor([[1, 2, 39, 30], [20, 0, 31, 40]]), torch.tensor([[3, 0, 1, 2]])
        assert_same(crop_resize(image, boxes, (16, 20)), crop_resize_plain(image, boxes, (16, 20)))
        assert_same(rearrange(image, order, (2, 2)), rearrange_plain(image, order, (2, 2)))

    def test_offsets_past_four_gigabytes(self, on):
        # Only the pages of these few rows are ever touched.
        rows = torch.empty(40, 120_000_000, dtype=torch.uint8, device=on)
        image = rows[:, :150].view(40, 50, 3).copy_(noise(40, 50))
        boxes, order = torch.tensor([[0, 20, 50, 40], [40, 0, 50, 40]]), torch.tensor([[1, 0]])
        assert_same(crop_resize(image, boxes, (9, 9)), crop_resize_plain(noise(40, 50), boxes, (9, 9)))
        assert_same(rearrange(image, order, (2, 1)), rearrange_plain(noise(40, 50), order, (2, 1)))


@pytest.mark.parametrize("path", _native.image_paths())
def test_no_read_passes_the_image_s_end(monkeypatch, path):
    monkeypatch.setenv("VABS_IMAGE_PATH", path)
    end = 4 * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + end), mmap.PAGESIZE, 0) == 0
    for height, width in [(height, width) for height in (1, 31, 32) for width in (1, 4, 5, 6, 7, 64, 65)]:
        image = memory[end - 3 * height * width : end].view(height, width, 3).copy_(noise(height, width))
        boxes = torch.tensor([[0, 0, width, height]])
        for size in [(40, 9), (9, 70)]:
            assert_same(crop_resize(image, boxes, size), crop_resize_plain(image, boxes, size))


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_any_thread_count_gives_the_same_views(request, threads):
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(threads)
    image, boxes = (
        noise(300, 400),
        torch.tensor([*corners(0, 0, 400, 300), *corners(9, 0, 99, 300), (5, 5, 6, 6)]),
    )
    assert_same(crop_resize(image, boxes, (70, 50)), crop_resize_plain(image, boxes, (70, 50)))


def test_patches_multiply_a_convolution_s_weight():
    image, boxes = noise(8, 12), torch.tensor([[0, 0, 12, 8]])
    weight = torch.randn(5, 3, 2, 2, generator=torch.Generator().manual_seed(0))
    raster = torch.conv2d(image.permute(2, 0, 1) / 255, weight, stride=2).flatten(1).T
    patches = crop_patches(image, boxes, (8, 12), patch=2, merge=2, mean=(0, 0, 0), std=(1, 1, 1))[0]
    by_block = [corner + step for corner in (0, 2, 4, 12, 14, 16) for step in (0, 1, 6, 7)]
    torch.testing.assert_close(patches @ weight.flatten(1).T, raster[by_block])


def test_rearrange_shows_the_named_piece_and_leaves_the_remainder(device):
    image = torch.arange(15, dtype=torch.uint8, device=device).view(3, 5, 1).expand(3, 5, 3)
    result = rearrange(image, torch.tensor([[1, 2, 3, 0]]), (2, 2))
    assert result[0, :, :, 0].tolist() == [[2, 3, 5, 6, 4], [7, 8, 0, 1, 9], [10, 11, 12, 13, 14]]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.uint64])
def test_boxes_of_any_integer_type_and_layout(device, dtype):
    image, boxes = noise(30, 40), torch.tensor([[1, 2, 30, 20], [0, 9, 40, 30]])
    views = crop_resize(image.to(device), boxes.T.contiguous().T.to(device, dtype), (8, 8))
    assert_same(views, crop_resize_plain(image, boxes, (8, 8)))


@pytest.mark.parametrize(("where", "count"), [("cpu", 0), ("meta", 0), ("meta", 5)])
def test_shapes_without_data(where, count):
    image, boxes = noise(20, 30).to(where), torch.empty(count, 4, dtype=torch.int32, device=where)
    results = [
        crop_resize(image, boxes, (8, 12)),
        crop_patches(image, boxes, (8, 12), patch=4, dtype=torch.bfloat16, **NORMALISE),
        rearrange(image, boxes, (2, 2)),
    ]
    assert [(result.shape, result.dtype, result.device.type) for result in results] == [
        ((count, 8, 12, 3), torch.uint8, where),
        ((count, 6, 48), torch.bfloat16, where),
        ((count, 20, 30, 3), torch.uint8, where),
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": torch.zeros(20, 30, 3)}, "uint8 tensor"),
        ({"image": torch.zeros(3, 20, 30, dtype=torch.uint8)}, "height, width, 3"),
        ({"image": noise(20, 30).numpy()}, "got ndarray"),
        ({"image": noise(0, 30)}, "height and width"),
        ({"boxes": torch.tensor([0, 0, 5, 5])}, r"shape \(N, 4\)"),
        ({"boxes": torch.tensor([[0.0, 0, 5, 5]])}, "integer tensor"),
        ({"boxes": torch.tensor([[0, 0, 5, 5]], device="meta")}, "meta device"),
        ({"boxes": torch.tensor([[5, 0, 5, 5]])}, "empty or outside"),
        ({"boxes": torch.tensor([[0, -1, 5, 5]])}, "empty or outside"),
        ({"boxes": torch.tensor([[0, 0, 31, 5]])}, "outside the 30x20 image"),
        ({"boxes": torch.tensor([[0, 0, 5, 21]])}, "outside the 30x20 image"),
        ({"size": 8}, "size must be two integers"),
        ({"size": (8, 0)}, "size must be two integers"),
        ({"size": (8.0, 8.0)}, "size must be two integers"),
        ({"merge": 4}, r"multiple of patch \* merge"),
        ({"patch": 0}, "patch and merge"),
        ({"filter": "nearest"}, "filter must be"),
        ({"dtype": torch.float64}, "dtype must be"),
        ({"mean": 0.5}, "mean must be three"),
        ({"std": (1, 0, 1)}, "std must not be zero"),
    ],
)
def test_bad_crop_arguments(change, message):
    good = {"image": noise(20, 30), "boxes": torch.tensor([[0, 0, 5, 5]]), "size": (8, 8), "patch": 4}
    with pytest.raises(ValueError, match=message):
        crop_patches(**good | NORMALISE | change)


@pytest.mark.parametrize(
    ("order", "grid", "message"),
    [
        ([1, 2, 3, 4], (2, 2), "from 0 to 3"),
        ([-1, 0, 1, 2], (2, 2), "from 0 to 3"),
        ([0, 1, 2], (2, 2), r"shape \(N, 4\)"),
        ([0, 1, 2, 3], (4, 1), "finer than"),
    ],
)
def test_bad_rearrange_arguments(order, grid, message):
    with pytest.raises(ValueError, match=message):
        rearrange(noise(3, 8), torch.tensor([order]), grid)


def test_host_indices_are_checked_for_an_image_on_a_device(device):
    image = noise(20, 30).to("meta" if device.type == "cpu" else device)
    with pytest.raises(ValueError, match="outside the 30x20 image"):
        crop_resize(image, torch.tensor([[0, 0, 31, 5]]), (8, 8))
    with pytest.raises(ValueError, match="from 0 to 3"):
        rearrange(image, torch.tensor([[1, 2, 3, 4]]), (2, 2))


def test_the_path_can_be_forced(monkeypatch):
    monkeypatch.setenv("VABS_IMAGE_PATH", "portable")
    assert image_path("cpu") == image_path("mps") == "C++ portable"
    monkeypatch.setenv("VABS_IMAGE_PATH", "mmx")
    with pytest.raises(ValueError, match="VABS_IMAGE_PATH must be one of"):
        image_path("cpu")


def test_kernels_clamp_indices_that_nothing_has_checked(device):
    if device.type == "cpu" and "simulated-cuda" not in _native.image_paths():
        pytest.skip("needs a build with CMAKE_ARGS=-DVABS_SIMULATE_CUDA=ON")
    on = _native.Launch("cuda" if device.type == "cuda" else "simulated-cuda", 1, 0, 0)
    image, out = noise(20, 30).to(device), torch.empty(3, 20, 30, 3, dtype=torch.uint8, device=device)
    source = _native.Image(image.data_ptr(), 20, 30, 90)
    wild = torch.tensor([[-9, -(2**62), 2**62, 99], [50, 50, 60, 60], [8, 2, 3, 1]], device=device)

    views = _native.Views(out.data_ptr(), 20, 30, 1, 1, 1)
    job = _native.Resize(
        source, wild.data_ptr(), 3, _native.Filter.bicubic, _native.VerticalFirst.tall, views, 0
    )
    workspace = out.new_empty(job.workspace_bytes(on))
    job.run(workspace.data_ptr(), on)
    tame = torch.tensor([[0, 0, 30, 20], [29, 19, 30, 20], [8, 2, 9, 3]])
    assert_same(out, crop_resize_plain(image, tame, (20, 30)))

    _native.Rearrange(source, wild.data_ptr(), 3, 2, 2, out.data_ptr()).run(on)
    assert_same(out, rearrange_plain(image, wild.clamp(0, 3), (2, 2)))


@pytest.mark.gpu
def test_a_graph_captured_on_a_side_stream_reads_new_boxes():
    assert image_path("cuda") == "CUDA"
    image = noise(300, 400).cuda()
    boxes, order = torch.tensor(corners(0, 0, 400, 300)).cuda(), torch.tensor([[0, 1, 2, 3]]).cuda()

    def run(patchify, shuffle):
        return patchify(image, boxes, (64, 64), patch=16, **NORMALISE), shuffle(image, order, (2, 2))

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        eager = run(crop_patches, rearrange)
    stream.synchronize()
    torch.testing.assert_close(eager, run(crop_patches_plain, rearrange_plain), rtol=0, atol=0)

    with torch.cuda.graph(graph, stream=stream):
        replayed = run(crop_patches, rearrange)
    boxes.copy_(torch.tensor(corners(50, 10, 150, 290)))
    order.copy_(torch.tensor([[2, 0, 3, 1]]))
    graph.replay()
    torch.testing.assert_close(replayed, run(crop_patches_plain, rearrange_plain), rtol=0, atol=0)
