"""Timestamps for an MPEG program stream (.mpg) that do not depend on where a seek lands.

The format stores a timestamp only for the first frame that starts in each PES packet. FFmpeg infers the
others, or omits them, and often assigns a stored one to a neighbouring frame, most of all after a seek.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, dropwhile
from typing import Any

from vabs_fast.utils.cancellation import check_interrupt

_MAX_ERROR_FRAMES = 4  # A larger difference from the frame count is a real gap, or a variable frame rate.
_MAX_BACKWARD_TICKS = 90_000  # A larger step back than this second is a reset of the clock.


class PacketIndex:
    """Each packet's decoding timestamp, in ticks, from one sequential pass that decodes nothing."""

    def __init__(self, packets: Iterable[Any], default_duration: int) -> None:
        stored: list[tuple[int | None, int, bool]] = []
        self._index_by_position: dict[int, int] = {}  # Only a packet with a stored timestamp has a `pos`.
        for packet in (packet for packet in packets if packet.size):
            check_interrupt()
            if packet.pos is not None:
                self._index_by_position.setdefault(packet.pos, len(stored))
            stored.append((packet.dts, packet.duration or default_duration, packet.is_keyframe))
        max_error_frames = 0 if len(self._index_by_position) == len(stored) else _MAX_ERROR_FRAMES
        self._timestamps: list[int] = []
        keyframes = []
        end = next((dts for dts, *_ in stored if dts is not None), 0)
        clock_offset = 0
        for dts, duration, is_keyframe in stored:
            if self._timestamps and dts is not None:
                error = dts + clock_offset - end
                if error < -_MAX_BACKWARD_TICKS:
                    clock_offset -= error
                elif abs(error) > max_error_frames * duration:
                    end = max(end + error, self._timestamps[-1] + 1)
            self._timestamps.append(end)
            keyframes += [end] * is_keyframe
            end += duration
        start = keyframes[0] if keyframes else end  # No earlier packet can be decoded.
        self.keyframe_offsets, self.duration = [timestamp - start for timestamp in keyframes], end - start
        self.frame_duration = stored[-1][1] if stored else default_duration

    def assign_timestamps(self, packets: Iterator[Any]) -> Iterator[Any]:
        """Yield the packets after a seek from the first keyframe whose index is certain, with `dts` set."""
        first = next(packets)
        if self._index_by_position.get(first.pos) == 0:
            start, packets = 0, chain([first], packets)
        else:  # `first` may be the tail of a frame, with the next frame's `pos`.
            packets = dropwhile(lambda packet: packet.pos not in self._index_by_position, packets)
            if (first := next(packets, None)) is None:
                return
            start, packets = self._index_by_position[first.pos], chain([first], packets)
        for index, packet in dropwhile(lambda pair: not pair[1].is_keyframe, enumerate(packets, start)):
            if packet.size:  # An empty packet flushes the decoder.
                packet.pts, packet.dts = None, self._timestamps[min(index, len(self._timestamps) - 1)]
            yield packet
