"""PDFs and multi-page scans: every page is read, when it is needed, and results name the page."""

import gc
import io
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest
import torch
from PIL import Image, TiffImagePlugin

from tests.support.files import COLOURS, encoded, heic, multi_frame, pdf, squares, written
from tests.support.scenes import photo
from tests.support.serving import build_user_messages, run_server
from vabs_fast import InputError, Reasoner
from vabs_fast.backends.base import Prompt, View
from vabs_fast.cli.main import main
from vabs_fast.evaluate.item import WorkerJob
from vabs_fast.evaluate.worker import Method, Worker
from vabs_fast.media import Video, are_pages, describe_position, get_picture, read_image, read_media, scans
from vabs_fast.media.drawing import shrink_picture
from vabs_fast.utils.profiling import Usage

PAGES = [Image.new("RGB", (64 + 8 * n, 48), tuple(colour)) for n, colour in enumerate(COLOURS.tolist())]
CPU = torch.device("cpu")


@pytest.mark.parametrize("kind", ["PDF", "TIFF"])
def test_every_page_is_read_with_the_scans_own_pixels(tmp_path, kind):
    (tmp_path / "scan.png").write_bytes(data := multi_frame(PAGES, kind, dpi=(200, 200)))
    for media in (read_media(data), read_media(tmp_path / "scan.png")):
        assert are_pages(media)
        assert [page.size for page in media] == [page.size for page in PAGES]
        for page, colour in zip(media, COLOURS, strict=True):
            assert np.abs(np.asarray(page.to_pil()).astype(int) - colour).max() <= 3
            assert page.text == ""
    assert read_media(data) == media
    assert len(set(media)) == 4


def test_places_are_named(tmp_path):
    (tmp_path / "a.pdf").write_bytes(pdf([""] * 3))
    pages, mixed = read_media(tmp_path / "a.pdf"), read_media([PAGES[0], tmp_path / "a.pdf"])
    assert (describe_position(pages, 1), describe_position(read_media(pages[2:]), 0)) == ("page 2", "page 3")
    assert (describe_position(mixed, 0), describe_position(mixed, 2)) == (
        "image 1",
        "image 3 (page 2 of a.pdf)",
    )
    assert not are_pages(mixed)
    assert not are_pages(read_media([tmp_path / "a.pdf", pdf([""])]))


def tiff(*frames):
    """Each frame is an image and its tags."""
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for image, tags in frames:
            image.save(writer, "TIFF", tiffinfo=tags)
            writer.newFrame()
        return file.getvalue()


def test_a_tiffs_previews_are_no_pages_and_each_page_has_its_own_mode_and_turn():
    preview, image = (photo(8, 6), {254: 1}), photo(40, 30)
    first, second = read_media(tiff(preview, (image.convert("1"), {}), preview, (image, {274: 6})))
    assert np.array_equal(first.to_pil(), image.convert("1").convert("RGB"))
    assert (second.size, second.page.number) == ((30, 40), 2)
    assert np.array_equal(second.to_pil(), np.rot90(image, -1))
    assert read_image(tiff(preview, (image, {}))) == read_image(image)
    with pytest.raises(InputError, match="only its preview"):
        read_media(tiff(preview))


def test_a_scans_page_is_decoded_only_when_it_is_seen(monkeypatch):
    decode, frames = scans.reopen_and_decode, []
    monkeypatch.setattr(scans, "reopen_and_decode", lambda file, n: frames.append(n) or decode(file, n))
    views = [View.of(page.to(CPU)) for page in read_media(multi_frame(PAGES, "TIFF"))]
    assert len(set(views)) == 4
    assert views[2].to_pil().size == views[2].to_pil().size == (80, 48)
    assert frames == [2]


def test_a_pdfs_text_layer():
    assert [page.text for page in read_media(pdf([written("Total 4721"), ""]))] == ["Total 4721", ""]


def test_a_view_is_rendered_at_its_own_resolution():
    # These stripes are a quarter of a pixel wide at 300 dpi.
    stripes = " ".join(f"{72 + 0.12 * n:.2f} 0 0.06 72 re f" for n in range(16))
    (page,) = read_media(pdf([stripes]))
    assert page.size == (600, 300)
    row = np.asarray(page.to_pil((300, 100, 308, 104), (256, 64)))[32, :, 0]
    assert (row[4::16] == 0).all()
    assert (row[12::16] == 255).all()


@pytest.mark.parametrize(("rotation", "box"), [(0, (0, 150, 150, 300)), (90, (0, 0, 150, 150))])
def test_a_pages_boxes_are_upright_and_in_rgb(rotation, box):
    (page,) = read_media(pdf(["1 0 0 rg 0 0 36 36 re f"], page_keys=f"/Rotate {rotation}"))
    assert page.size == ((300, 600) if rotation else (600, 300))
    assert (np.asarray(shrink_picture(page, 50, box)) == (255, 0, 0)).all()
    assert (page.pixels[:, :, 1] == 0).float().mean() == pytest.approx(1 / 8, abs=0.005)


def test_what_was_typed_into_a_form_is_drawn():
    field = "<< /Subtype /Widget /FT /Tx /T (a) /V (4721) /F 4 /Rect [9 9 99 40] /DA (/F 20 Tf 0 g) >>"
    form = "/AcroForm << /Fields [] /NeedAppearances true /DR << /Font << /F 3 0 R >> >> >>"
    (page,) = read_media(pdf([""], page_keys=f"/Annots [{field}]", catalog_keys=form))
    assert (page.pixels < 64).sum() > 1000


def test_a_model_sees_a_page_as_it_sees_that_pages_rendering(loaded):
    backend = loaded("smolvlm").backend
    (page,) = read_media(pdf([written("Total 4721")]))
    views = [View(page, box, 40) for box in ((0, 0, 300, 300), (100, 0, 400, 300))]
    copies = [View.of(view.to_pil(backend.get_resolution(view)), 40) for view in views]
    with torch.inference_mode():
        chances = backend.score_choices([Prompt((view, "Which?")) for view in views + copies], ["A", "B"])
    np.testing.assert_allclose(chances[:2], chances[2:], atol=1e-6)
    assert chances[0] != pytest.approx(chances[1], abs=1e-6)


def test_threads_share_pdfs():
    def look(number):
        (page,) = read_media(pdf([written(number % 4)]))
        gc.collect(0)
        return page.text, shrink_picture(page, 100).tobytes()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(look, range(200))) == list(map(look, range(4))) * 50


def test_pdfs_that_cannot_be_read_say_why():
    lock = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -1 /O <{'1' * 64}> /U <{'2' * 64}> >> /ID [<00> <00>]"
    with pytest.raises(InputError, match="needs a password"):
        read_media(pdf([""], trailer_keys=lock))
    with pytest.raises(InputError, match="over 5000 pages"):
        read_media(pdf([""] * 5001))
    with pytest.raises(InputError, match=r"image on page 1 .* 400x300"):
        shrink_picture(read_media(encoded(photo(400, 300), "PDF"), max_pixels=10**5)[0], 50)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["PDF", "TIFF", "HEIC", "GIF", "PNG", "WEBP"])
def test_a_damaged_file_is_read_or_refused_in_one_line(kind):
    whole = heic(squares()) if kind == "HEIC" else multi_frame([p.resize((16, 8)) for p in PAGES], kind)
    rng, refusals = np.random.default_rng(0), []
    for _ in range(100):
        data = np.frombuffer(whole, np.uint8).copy()
        data[rng.integers(len(data), size=6)] = rng.integers(256, size=6)
        try:
            media = read_media(data.tobytes(), max_pixels=10**5)
            for place in media.list_even_times(3) if isinstance(media, Video) else range(len(media)):
                assert max(shrink_picture(get_picture(media, place), 8).size) <= 8
        except InputError as error:
            refusals.append(str(error))
    assert refusals
    assert not any("\n" in message for message in refusals)


def test_a_huge_sheet_is_read_within_the_limit():
    (page,) = read_media(pdf([""], size=(14400, 14400)), max_pixels=10**6)
    assert page.size == (1000, 1000)


@pytest.mark.parametrize("kind", ["PDF", "TIFF", "photos"])
def test_memory_does_not_grow_with_the_count(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("vabs_fast.media.picture.CACHE_BYTES", 8 << 20)
    if kind == "PDF":
        source = pdf(list(map(written, range(300))), size=(192, 192))
    elif kind == "TIFF":
        source = multi_frame([Image.new("1", (800, 800))] * 300, "TIFF", compression="group4")
    else:
        source = [tmp_path / f"{number}.jpg" for number in range(200)]
        for number, path in enumerate(source):
            Image.new("L", (800, 800), number).save(path)
    process = psutil.Process()
    before = process.memory_info().rss
    views = [View.of(picture.to(CPU)) for picture in read_media(read_media(source))]
    assert [view.to_pil().size for view in views] == [(800, 800)] * (200 if kind == "photos" else 300)
    assert process.memory_info().rss - before < 80e6  # Their pixels are at least 384 MB.


def test_a_photo_that_left_the_cache_is_read_again_unless_it_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr("vabs_fast.media.picture.CACHE_BYTES", 1000)
    paths = [tmp_path / f"{number}.png" for number in range(4)]
    for path, image in zip(paths, PAGES, strict=True):
        image.save(path)
    first, second, *_ = read_media(paths)
    assert first == read_image(PAGES[0])
    assert np.array_equal(first.to_pil(), PAGES[0])
    photo(30, 30).save(paths[1])
    with pytest.raises(InputError, match=r"1\.png: it has changed"):
        second.to_pil()


class SeesBlue:
    """A backend that says Yes to a blue view, and picks the first option."""

    device, box_scale, supports_reply_prefix = CPU, None, True

    def __init__(self):
        self.usage = Usage()

    def describe(self):
        return "scripted"

    def get_resolution(self, view):
        return 32, 32

    def score(self, prompts, _):
        views = (next(part for part in prompt.parts if isinstance(part, View)) for prompt in prompts)
        colours = (view.to_pil((1, 1)).getpixel((0, 0)) for view in views)
        return torch.tensor([5.0 if blue > 150 else -5.0 for _, _, blue in colours])

    def score_choices(self, prompts, _):
        return [[0.9, 0.1] for _ in prompts]

    def count_remaining_tokens(self, _):
        return math.inf

    def clear_cache(self):
        pass


@pytest.fixture(params=["PDF", "TIFF"])
def scan(request, tmp_path, monkeypatch):
    """Its third page is blue, and the commands load a backend that can tell."""
    for module in ("vabs_fast.reasoner", "vabs_fast.evaluate.worker"):
        monkeypatch.setattr(f"{module}.load", lambda *_, **__: Reasoner(SeesBlue()))
    (path := tmp_path / f"scan.{request.param}").write_bytes(multi_frame(PAGES, request.param))
    return path


def test_the_command_says_which_page(scan, tmp_path, capsys):
    saving = [f"--out={tmp_path / 'out.png'}", f"--trace={tmp_path / 'run.html'}"]
    assert main(["ask", str(scan), "Which? (A) x (B) y", "--target=van", "--mode=search", *saving]) == 0
    assert "of 80x48, in page 3" in capsys.readouterr().out
    assert Image.open(tmp_path / "out.png").size == (80, 48)
    assert "page 3" in (tmp_path / "run.html").read_text()


def test_an_evaluation_says_which_page_for_each_order_of_the_options(scan):
    method = Method(mode="search")
    outcome = Worker(method).solve(WorkerJob(scan.read_bytes(), "Which?", (("x", "y"), ("y", "x")), ("van",)))
    assert (outcome.get("error"), outcome["found_in"], outcome["answers"]) == (None, {"van": 2}, ["x", "y"])


@pytest.mark.parametrize("form", ["image_url", "file", "bare file"])
def test_the_server_says_which_page(scan, form):
    (message,) = build_user_messages(scan.read_bytes(), "Which? (A) x (B) y")
    if form != "image_url":
        url = message["content"][0]["image_url"]["url"]
        file = {"filename": scan.name, "file_data": url if form == "file" else url.partition(",")[2]}
        message["content"][0] = {"type": "file", "file": file}
    assert served([message])["found_in"] == {"van": 2}


def test_the_server_takes_heic_and_animations():
    assert served(build_user_messages(heic(squares()), "Which? (A) x (B) y"), "direct")["image_size"] == [
        128,
        32,
    ]
    animation = multi_frame([page.resize((50, 40)) for page in PAGES], "GIF")
    assert served(build_user_messages(animation, "Which? (A) x (B) y"), "direct")["image_size"] == [50, 40]
    with pytest.raises(openai.BadRequestError, match="4 frames of the animation"):
        served(build_user_messages(animation, "Which? (A) x (B) y"), max_pixels=7000)


def served(chat, mode="search", **service):
    with run_server(Reasoner(SeesBlue()), mode=mode, **service) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
        extra = {"vabs": {"targets": ["van"]}}
        return client.chat.completions.create(model="vabs", messages=chat, extra_body=extra).vabs
