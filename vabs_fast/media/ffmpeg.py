"""Reads upright frames of a local video with FFmpeg, and decodes only what leads up to each."""

import bisect
import io
import math
import os
import weakref
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from functools import partial
from itertools import chain, pairwise, zip_longest
from typing import Any

import numpy as np

from vabs_fast.errors import InputError, require_extra
from vabs_fast.media.files import MediaFile, OverwriteGuard, check_size, describe_error
from vabs_fast.media.packet_groups import classify_packet_groups
from vabs_fast.media.program_stream import PacketIndex
from vabs_fast.media.tone_mapping import ToneMapper, needs_mapping
from vabs_fast.media.video import MAX_FRAME_PIXELS, ROUNDING_SECONDS, Video

# These containers hold their own frames. A playlist would have FFmpeg open other files or addresses.
_LOCAL = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,ivf,yuv4mpegpipe,gif",
    "protocol_whitelist": "file",
}
_NEAR = 2  # Where keyframes are not listed, this many seconds are quicker to decode than to seek over.
_NEARLY_SQUARE = 0.02  # Such a pixel ratio comes from rounding a size, and is not worth a resample.
_MAX_REORDERED_PACKETS = 16  # H.264 and HEVC store a frame at most this far from its display order.
_DEFAULT_FRAME_RATE = 25
_MAX_DECODERS, _MAX_THREADS = 4, 16
_MIN_SECONDS_PER_DECODER = 30  # Each one first decodes from the preceding keyframe.


class FfmpegVideo(Video):
    def __init__(self, file: MediaFile, thread_count: int = 0) -> None:
        """With a `thread_count` of 0, FFmpeg chooses it."""
        require_extra("av", "video", "reading a video")
        import av

        super().__init__(file.name)
        self._file, self._guard = file, None if isinstance(file.source, bytes) else OverwriteGuard(file)
        with self._translate_errors():
            source = io.BytesIO(file.source) if isinstance(file.source, bytes) else "file:" + file.source
            try:
                self._container: Any = av.open(source, container_options=_LOCAL)
            except av.error.ArgumentError:
                raise InputError(f"cannot read {self.name}: it is a playlist, or no kind of video") from None
            stream: Any = self._container.streams.best("video")
            if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
                raise InputError(f"cannot read {self.name}: it has no video in it, or it is cut off")
            if stream.codec_context is None or not stream.codec_context.width:
                raise InputError(f"cannot read {self.name}: it is damaged, or its codec is unknown")
            check_size(self.name, (stream.codec_context.width, stream.codec_context.height), MAX_FRAME_PIXELS)
            self._stream = stream
            stream.codec_context.thread_type, stream.codec_context.thread_count = "AUTO", thread_count
            self._tick: Fraction = stream.time_base
            self._packet_index = self._index_packets() if self._container.format.name == "mpeg" else None
            self._is_untimed = self._container.format.name in ("avi", "mpeg")  # They lack display times.
            self._packet_groups: list[tuple[float, bool]] | None = None
            self._has_dts = False  # whether any decoded frame has had one
            self._target = -math.inf
            self._planned_targets: list[float] = []  # If there are any, no other target is requested.
            self._shown, self._next = self._restart_decoding(), next(self._frames, None)
            if self._shown is None:
                raise InputError(f"cannot read {self.name}: it is cut off, or has no frames")
            self._start: int = self._shown.pts
            aspect = min(max(stream.sample_aspect_ratio or 1, 0.25), 4)  # A camcorder's pixels are oblong.
            if abs(aspect - 1) < _NEARLY_SQUARE:
                aspect = 1
            self._stored = width, height = max(1, round(self._shown.width * aspect)), self._shown.height
            self._is_transposed, self._steps = _read_orientation(self._shown)
            self.size = (height, width) if self._is_transposed else self._stored
            self._tone_mapper = ToneMapper()
            self._shrinker = av.video.reformatter.VideoReformatter()
            self.duration = self._measure_duration()

    def list_keyframes(self) -> list[float]:
        """This reads the file, but decodes nothing."""
        if self._packet_index:
            return [float(offset * self._tick) for offset in self._packet_index.keyframe_offsets]
        times = sorted(time for time, _ in self._read_packet_groups())
        return [time for time in times if 0 <= time <= self.duration]

    def list_static_intervals(self) -> list[tuple[float, float]]:
        groups = [] if self._packet_index else self._read_packet_groups()
        return [(start, end) for (start, is_static), (end, _) in pairwise(groups) if is_static]

    def _read_packet_groups(self) -> list[tuple[float, bool]]:
        """Return each keyframe's time, and whether its group of packets is static."""
        with self._lock, self._translate_errors():
            if self._packet_groups is None:
                self._shown = None
                self._container.seek(self._start, stream=self._stream)
                self._packet_groups = [
                    (float((pts - self._start) * self._tick), is_static)
                    for pts, is_static in classify_packet_groups(self._container.demux(self._stream))
                ]
            return self._packet_groups

    def read_thumbnails(
        self, timestamps: Sequence[float], size: tuple[int, int]
    ) -> Generator[tuple[float, np.ndarray]]:
        """Separate decoders read consecutive intervals, which scales better than one decoder's threads."""
        # With a packet index, each decoder would index the whole file again.
        if self._packet_index or (self._guard and not self._guard.can_reopen()):
            yield from super().read_thumbnails(timestamps, size)
            return
        self._require_open()
        cpu_count, length = min(os.cpu_count() or 1, _MAX_THREADS), timestamps[-1] - timestamps[0]
        decoder_count = min(_MAX_DECODERS, cpu_count, 1 + int(length / _MIN_SECONDS_PER_DECODER))
        with ExitStack() as stack:
            queues = []
            for part in map(np.ndarray.tolist, np.array_split(np.array(timestamps), decoder_count)):
                video = stack.enter_context(FfmpegVideo(self._file, cpu_count // decoder_count))
                video._planned_targets = [video._convert_to_ticks(time + ROUNDING_SECONDS) for time in part]
                executor = ThreadPoolExecutor(1, "vabs-video")
                stack.callback(executor.shutdown, cancel_futures=True)
                thumbnails = executor.map(partial(video.read_thumbnail, size=size), part)
                queues.append(zip(part, thumbnails, strict=True))
            yield from filter(None, chain.from_iterable(zip_longest(*queues)))

    def _convert_to_ticks(self, seconds: float) -> int:
        return self._start + math.floor(seconds / self._tick)

    def _decode_frame(self, seconds: float) -> np.ndarray:
        with self._translate_errors():
            frame = self._find_frame(seconds)
            if needs_mapping(frame):
                return self._orient_pixels(self._tone_mapper(frame, *self._stored))
            width, height = self._stored
            return self._orient_pixels(frame.to_ndarray(format="rgb24", width=width, height=height))

    def _decode_thumbnail(self, seconds: float, size: tuple[int, int]) -> np.ndarray:
        """FFmpeg shrinks the frame before it converts the colours, so no full-size RGB is made."""
        width, height = size[::-1] if self._is_transposed else size
        with self._translate_errors():
            small = self._shrinker.reformat(
                self._find_frame(seconds), width, height, "rgb24", interpolation="AREA"
            )
            return self._orient_pixels(small.to_ndarray())

    def _orient_pixels(self, pixels: np.ndarray) -> np.ndarray:
        if self._is_transposed:
            pixels = pixels.transpose(1, 0, 2)
        down, across = self._steps
        return np.ascontiguousarray(pixels[::down, ::across])

    def _release(self) -> None:
        self._container.close()
        if self._guard:
            self._guard.close()

    def _index_packets(self) -> PacketIndex:
        frame_duration = round(1 / (self._tick * (self._stream.guessed_rate or _DEFAULT_FRAME_RATE)))
        packet_index = PacketIndex(self._container.demux(self._stream), frame_duration)
        self._container.seek((self._stream.start_time or 0) - round(_NEAR / self._tick), stream=self._stream)
        return packet_index

    def _measure_duration(self) -> float:
        if self._packet_index:
            return float(self._packet_index.duration * self._tick)
        if self._is_untimed and self._stream.duration:
            return float(self._stream.duration * self._tick)
        if self._stream.duration and not self._container.format.name.startswith("mpeg"):
            return float(((self._stream.start_time or 0) + self._stream.duration - self._start) * self._tick)
        # MPEG's length is a guess, Matroska's is the whole file's, and a browser's recording has none.
        stated = (self._container.duration or 0) / 1e6
        ends: dict[int, float] = {}
        for _ in self._try_seeks(self._start + round(stated / self._tick)):
            for packet in (packet for packet in self._container.demux() if packet.pts is not None):
                end = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                ends[packet.stream.index] = max(end, ends.get(packet.stream.index, end))
            if self._stream.index in ends:
                break
        if self._stream.index not in ends or max(ends.values()) < stated - _NEAR:
            raise InputError(f"cannot read {self.name}: it is cut off")
        self._shown = None
        return ends[self._stream.index] - float(self._start * self._tick)

    def _find_frame(self, seconds: float) -> Any:
        """Decodes up to the frame that is on screen at that time."""
        self._target = target = self._convert_to_ticks(seconds)
        if self._shown is None or target < self._shown.pts or self._is_far(target):
            self._seek(target)
        while self._next is not None and self._next.pts <= target:
            self._shown, self._next = self._next, next(self._frames, None)
        if self._next is None and self._shown is not None:
            missing = (target - self._shown.pts - (self._shown.duration or 0)) * self._tick
            if missing > _NEAR:
                self._shown = None
        if self._shown is None:
            raise InputError(f"cannot read {self.name}: it is cut off")
        return self._shown

    def _is_far(self, target: int) -> bool:
        """Says whether a seek would skip any decoding."""
        if self._next is None:
            return False
        index = self._stream.index_entries
        if len(index) and index[len(index) - 1].timestamp >= target:
            keyframe = index.search_timestamp(target)
            return keyframe >= 0 and index[keyframe].timestamp > self._next.pts
        return (target - self._next.pts) * self._tick > _NEAR

    def _try_seeks(self, target: int) -> Iterator[None]:
        """A seek can land past its target, so it is tried further and further back."""
        back, second = 0, round(1 / self._tick)
        while True:
            self._container.seek(target - back, stream=self._stream)
            yield
            if target - back < self._start - second:
                break
            back = 2 * back or second

    def _seek(self, target: int) -> None:
        for _ in self._try_seeks(target):
            self._shown = self._restart_decoding()
            if self._shown is not None and self._shown.pts <= target:
                break
        self._next = next(self._frames, None)

    def _restart_decoding(self) -> Any:
        # With no cycle, a video that is dropped frees its file and its decoder's threads at once.
        decode = FfmpegVideo._decode_untimed if self._is_untimed else FfmpegVideo._decode
        self._frames = decode(weakref.proxy(self))
        return next(self._frames, None)

    def _decode(self) -> Iterator[Any]:
        """A non-reference frame is skipped if another one is known to replace it before the next target."""
        codec, recent = self._stream.codec_context, deque[int](maxlen=_MAX_REORDERED_PACKETS)
        for packet in self._container.demux(self._stream):
            is_replaced = False
            if (pts := packet.pts) is not None:
                targets = self._planned_targets or [self._target]
                target = targets[min(bisect.bisect_left(targets, pts), len(targets) - 1)]
                is_replaced = any(pts < other <= target for other in recent)
                recent.append(pts)
            codec.skip_frame = "NONREF" if is_replaced else "DEFAULT"
            yield from (frame for frame in packet.decode() if frame.pts is not None)

    def _decode_untimed(self) -> Iterator[Any]:
        """Frames leave the decoder in order, each at the time of the packet that released it."""
        packets, time, step = self._container.demux(self._stream), None, 1
        if self._packet_index:
            packets, step = self._packet_index.assign_timestamps(packets), self._packet_index.frame_duration
        for frame in chain.from_iterable(packet.decode() for packet in packets):
            if frame.dts is not None:
                time, self._has_dts = frame.dts, True
            elif time is not None:  # The end of the file released it.
                time += step
            elif not self._has_dts:  # The whole video is shorter than the decoder's delay.
                time = 0
            else:  # Its time is unknown, so `_seek` must start further back.
                return
            frame.pts = time
            yield frame

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        import av

        self._require_open()
        try:
            yield
        except av.FFmpegError as error:
            self._shown = None
            cause = "it is not a video, or it is cut off or damaged"
            if isinstance(error, FileNotFoundError | IsADirectoryError | PermissionError):
                cause = describe_error(error, self.name)
            raise InputError(f"cannot read {self.name}: {cause}") from None
        finally:
            if self._guard:
                self._guard.check_not_overwritten()


def _read_orientation(frame: Any) -> tuple[bool, tuple[int, int]]:
    """Returns whether a player transposes the frame, and its steps down and across, with -1 for a flip.

    The display matrix is read whole, since its angle alone takes a mirror for a half turn.
    """
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, (1, 1)
    a, b, _, c, d, *_ = np.frombuffer(matrix, np.int32).tolist()  # (x, y) is shown at (ax + cy, bx + dy).
    is_transposed = abs(b) > abs(a)
    down, across = (b, c) if is_transposed else (d, a)
    return is_transposed, (-1 if down < 0 else 1, -1 if across < 0 else 1)
