"""Seeking, against a plain decode from start to end; and files that are not what they should be."""

import gc
import os
import random
import weakref
from fractions import Fraction
from itertools import accumulate
from pathlib import Path

import av
import numpy as np
import psutil
import pytest
from PIL import Image

from tests.support.clips import decoded, panning, write_clip
from tests.support.scenes import photo
from vabs_fast import InputError
from vabs_fast.media import open_video, read_media
from vabs_fast.media.ffmpeg import FfmpegVideo
from vabs_fast.media.video import VideoPart

# Real clips, which are not ours to publish.
REAL = Path(os.environ.get("VABS_TEST_CLIPS", Path(__file__).parents[3] / "shared/data/video"))
FAST_START = {"movflags": "faststart"}
UNEVEN = list(accumulate(random.Random(0).choices([10, 40, 40, 170, 900], k=119), initial=0))


def assert_right_frames(path, count):
    """At a frame's own time and just before the next one's: at random, then forwards."""
    times, prints = zip(*((time, hash(image.tobytes())) for time, image in decoded(path)), strict=True)
    rng, last = random.Random(1), len(times) - 1
    order = [last, 0, *rng.choices(range(last), k=count), *sorted(rng.choices(range(last), k=count))]
    with open_video(path) as video:
        ends = [*(time - 1e-4 for time in times[1:]), video.duration]
        for index in order:
            for time in (times[index], ends[index]):
                pixels = video.frame_at(time)
                assert hash(pixels.numpy().tobytes()) == prints[index], (index, time)
        assert pixels.shape == (*video.size[::-1], 3)
        assert times[-1] <= video.duration < times[-1] + 1


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clips") / "a.mp4", panning(120), UNEVEN, g="25")


@pytest.mark.parametrize("path", sorted(REAL.glob("*")), ids=lambda path: path.name)
def test_real_clips(path):
    assert_right_frames(path, 5)


@pytest.mark.parametrize(("ratio", "width"), [("4:3", 320), ("10:11", 218), ("224:225", 240)])
def test_pixels_are_made_square_unless_they_nearly_are(tmp_path, ratio, width):
    options = {"x264-params": f"sar={ratio.replace(':', '/')}"}
    with open_video(
        write_clip(tmp_path / "a.ts", panning(5, (240, 120)), range(0, 200, 40), **options)
    ) as video:
        assert (video.size, video.frame_at(0).shape) == ((width, 120), (120, width, 3))


@pytest.mark.parametrize("start", [0, 7300])
@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {}),
        ("open.mp4", "libx264", {"x264-params": "open-gop=1:b-adapt=0"}),
        ("a.mkv", "libx264", {}),
        ("a.ts", "libx264", {}),
        ("a.flv", "libx264", {}),
        ("a.mov", "mpeg4", {"bf": "2"}),
        ("a.webm", "libvpx-vp9", {"deadline": "realtime"}),
    ],
)
def test_a_variable_rate_and_a_late_start(tmp_path, name, codec, options, start):
    times = [start + time for time in UNEVEN]
    assert_right_frames(write_clip(tmp_path / name, panning(120), times, codec, g="25", **options), 15)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.avi", "libx264"), ("a.avi", "mpeg4"), ("a.mpg", "mpeg2video"), ("a.wmv", "wmv2")]
)
def test_containers_that_misstate_their_times(tmp_path, name, codec):
    options = {"g": "25", "b": "3M", "bf": "0" if codec == "wmv2" else "2"}
    path = write_clip(
        tmp_path / name, panning(150, (352, 288)), range(150), codec, tick=Fraction(1, 25), **options
    )
    frames, video = [image for _, image in decoded(path)], open_video(path)
    assert video.duration == pytest.approx(6, abs=0.05)
    for index in (149, 0, 148, *random.Random(0).sample(range(150), 8)):
        np.testing.assert_array_equal(video.frame_at(index / 25), frames[index])


@pytest.mark.parametrize(
    ("codec", "bit_rate", "keyframe_interval", "copy_count"),
    [
        ("mpeg1video", "20k", "12", 1),
        ("mpeg2video", "60k", "1", 1),
        ("mpeg2video", "60k", "12", 2),
        ("libx264", "20k", "12", 1),
    ],
)
def test_program_stream_seeks_match_sequential_decode(
    tmp_path, codec, bit_rate, keyframe_interval, copy_count
):
    """Several frames share a PES packet. Concatenating copies resets the clock."""
    options = {"g": keyframe_interval, "b": bit_rate, "bf": "2"}
    path = write_clip(tmp_path / "a.mpg", panning(75), range(75), codec, tick=Fraction(1, 25), **options)
    path.write_bytes(path.read_bytes() * copy_count)
    with av.open(path) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    video = open_video(path)
    assert video.duration == pytest.approx(len(frames) / 25)
    for index in reversed(range(len(frames))):
        np.testing.assert_array_equal(video.frame_at(index / 25), frames[index], f"frame {index}")


def test_program_stream_keeps_gaps_between_timestamps(tmp_path):
    ticks = [*range(20), *range(70, 90)]
    path = write_clip(
        tmp_path / "a.mpg", panning(40, (352, 288)), ticks, "mpeg2video", tick=Fraction(1, 25), b="3M"
    )
    video, frames = open_video(path), [image for _, image in decoded(path)]
    for index in (39, 30, 10):
        np.testing.assert_array_equal(video.frame_at(ticks[index] / 25), frames[index])


@pytest.mark.parametrize("name", ["a.mp4", "a.ts"])
def test_thumbnails_read_together_equal_those_read_singly(tmp_path, name):
    path = write_clip(tmp_path / name, panning(120), [3 * time for time in UNEVEN], g="25")
    video, rng = VideoPart(open_video(path), 1, 1000), random.Random(0)
    timestamps = sorted({0, 1, video.duration, *(rng.uniform(1, video.duration) for _ in range(40))})
    thumbnails = dict(video.read_thumbnails(timestamps, (48, 32)))
    assert sorted(thumbnails) == timestamps
    for timestamp in reversed(timestamps):
        np.testing.assert_array_equal(thumbnails[timestamp], video.read_thumbnail(timestamp, (48, 32)))


@pytest.mark.parametrize(
    ("rotation", "corner"), [(0, (0, 0)), (90, (-1, 0)), (180, (-1, -1)), (-90, (0, -1))]
)
def test_a_rotated_clip_is_upright(tmp_path, rotation, corner):
    stored = np.zeros((32, 48, 3), np.uint8)
    stored[:16, :16] = 255
    video = open_video(write_clip(tmp_path / "a.mp4", [stored] * 3, [0, 40, 80], rotation=rotation))
    assert video.size == ((32, 48) if rotation % 180 else (48, 32))
    assert video.frame_at(0.05)[corner].min() > 200


def test_one_frame_is_a_video(tmp_path):
    video = open_video(write_clip(tmp_path / "a.mp4", panning(1), [0]))
    assert video.frame_at(video.duration).equal(video.frame_at(0))


@pytest.mark.parametrize("name", ["a.avi", "a.mpg"])
@pytest.mark.parametrize("frame_count", [1, 2, 4])
def test_video_shorter_than_decoder_delay_seeks_backward(tmp_path, name, frame_count):
    path = write_clip(tmp_path / name, panning(frame_count), range(frame_count), tick=Fraction(1, 25))
    with av.open(path) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    video = open_video(path)
    for index in reversed(range(frame_count)):
        np.testing.assert_array_equal(video.frame_at(index / 25), frames[index])


def test_bytes_and_awkward_names_read_as_the_file_does(clip, tmp_path):
    (copy := tmp_path / "é: a %d clip.MP4").write_bytes(clip.read_bytes())
    for source in (clip.read_bytes(), copy, [str(copy)]):
        assert read_media(source).frame_at(3).equal(open_video(clip).frame_at(3))


def test_keyframes_are_listed_without_losing_the_place(clip):
    with av.open(clip) as container:
        expected = [frame.time for frame in container.decode(video=0) if frame.key_frame]
    video = open_video(clip)
    video.frame_at(1)
    assert video.list_keyframes() == pytest.approx(expected)
    assert video.frame_at(2).equal(open_video(clip).frame_at(2))


def test_only_what_leads_up_to_a_frame_is_decoded(clip, monkeypatch):
    decode, times = FfmpegVideo._decode, []
    monkeypatch.setattr(
        FfmpegVideo, "_decode", lambda self: (times.append(f.time) or f for f in decode(self))
    )
    video = open_video(clip)
    times.clear()
    video.frame_at(UNEVEN[110] / 1000)
    assert 0 < len(times) <= 26


def test_memory_does_not_grow_with_the_length(tmp_path):
    count, process = 600, psutil.Process()
    path = write_clip(
        tmp_path / "a.mp4", panning(count, (320, 240)), range(0, 40 * count, 40), preset="ultrafast", g="9999"
    )
    video = open_video(path)
    video.frame_at(4)
    before = process.memory_info().rss
    for time in (*video.list_even_times(20), 0):
        video.frame_at(time)
        assert process.memory_info().rss - before < 20e6  # the frames, as decoded, are 69 MB


def test_a_video_is_freed_when_dropped_and_refuses_once_closed(clip):
    gc.disable()
    try:
        reference = weakref.ref(open_video(clip))
        assert reference() is None
    finally:
        gc.enable()
    with open_video(clip) as video:
        pass
    with pytest.raises(InputError, match="closed"):
        video.frame_at(5)


@pytest.mark.parametrize("time", [-0.1, 1e6, float("nan"), "1", None])
def test_a_time_outside_the_clip_is_refused(clip, time):
    with pytest.raises(InputError, match=r"is no time in .*a\.mp4, which lasts"):
        open_video(clip).frame_at(time)


@pytest.mark.parametrize("name", ["list.m3u8", "list.mp4"])
@pytest.mark.parametrize(
    "text",
    ["#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n", "ffconcat version 1.0\nfile {}\n"],
    ids=["hls", "concat"],
)
def test_a_playlist_is_refused(tmp_path, name, text):
    other = write_clip(tmp_path / "other.ts", panning(25), range(0, 1000, 40))
    (tmp_path / name).write_text(text.format(other.name))
    assert open_video(other).size == (96, 64)
    with pytest.raises(InputError, match=f"{name}: it is (a playlist|not a video)"):
        read_media(tmp_path / name)


@pytest.mark.parametrize("name", ["a.mp4", "index first.mp4", "a.mkv"])
@pytest.mark.parametrize("share", [0, 0.01, 0.6])
def test_a_cut_off_file_is_named(tmp_path, name, share):
    whole = write_clip(tmp_path / f"whole{Path(name).suffix}", panning(120), UNEVEN, g="25")
    if "first" in name:
        with av.open(whole) as source, av.open(whole := tmp_path / "b.mp4", "w", options=FAST_START) as copy:
            stream = copy.add_stream_from_template(source.streams.video[0])
            for packet in (packet for packet in source.demux() if packet.size):
                packet.stream = stream
                copy.mux(packet)
    (tmp_path / name).write_bytes(whole.read_bytes()[: int(share * whole.stat().st_size)])
    with pytest.raises(InputError, match=f"^cannot read [^\n]*{name}: [^\n]*cut off"):
        open_video(tmp_path / name).frame_at(UNEVEN[-1] / 1000)


def test_other_files_are_named_with_their_cause(clip, tmp_path):
    photo(40, 30).save(tmp_path / "photo.mp4", "PNG")
    (tmp_path / "directory.mp4").mkdir()
    with av.open(tmp_path / "sound.mp4", "w") as container:
        stream = container.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 1024), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        container.mux([*stream.encode(frame), *stream.encode()])
    causes = {
        "photo": "no kind of video",
        "directory": "directory",
        "sound": "no video",
        "lost": "No such file",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=rf"{name}\.mp4: .*{cause}"):
            read_media(tmp_path / f"{name}.mp4")
    with pytest.raises(InputError, match="one video, or images"):
        read_media([clip, photo(40, 30)])


def test_pixels_that_are_not_square(tmp_path):
    write_clip(path := tmp_path / "a.mp4", panning(3), range(0, 120, 40), **{"x264-params": "sar=4/3"})
    with open_video(path) as video:
        assert (video.size, video.frame_at(0).shape) == ((128, 64), (64, 128, 3))


@pytest.mark.parametrize("rotation", [0, 90, 180])
def test_a_thumbnail_is_the_upright_frame_averaged(tmp_path, rotation):
    video = open_video(write_clip(tmp_path / "a.mp4", panning(3), [0, 40, 80], rotation=rotation))
    expected = Image.fromarray(video.frame_at(0.05).numpy()).resize((32, 48), Image.Resampling.BOX)
    thumbnail = Image.fromarray(video.read_thumbnail(0.05, (32, 48)))
    # Only brightness is compared, since FFmpeg keeps a thumbnail's colour at half its width.
    assert abs(np.asarray(thumbnail.convert("L"), int) - np.asarray(expected.convert("L"))).mean() < 5


def test_a_part_gives_no_frame_from_outside_it(clip):
    whole, (start, last, end) = open_video(clip), (UNEVEN[index] / 1000 for index in (30, 59, 60))
    with VideoPart(whole, start, end) as part:
        assert part.frame_at(0).equal(whole.frame_at(start))
        assert part.frame_at(end).equal(whole.frame_at(last))
        assert part.list_even_times(1) == pytest.approx([(start + end) / 2])
        assert (
            part.list_keyframes() == [time for time in whole.list_keyframes() if start <= time <= end] != []
        )
    assert not whole.frame_at(end).equal(whole.frame_at(last))


def test_tags_that_are_not_utf8_do_no_harm(tmp_path):
    data = write_clip(tmp_path / "a.mkv", panning(5), range(0, 200, 40)).read_bytes()
    assert b"Lavf" in data
    assert open_video(data.replace(b"Lavf", b"\xe9\xffvf")).size == (96, 64)
