"""Tone-maps HDR and wide-gamut frames for an ordinary screen, with FFmpeg's filters."""

from typing import Any

import numpy as np
from PIL import Image

from vabs_fast.errors import require_extra

# The numbers are those of ITU-T H.273.
_PQ, _HLG = 16, 18
_WIDE_PRIMARIES = (9, 11, 12)  # BT.2020, DCI-P3 and Display P3

# FFmpeg's colorimetric intent keeps colours but clips all that is brighter than paper. Its perceptual one
# keeps highlights but dims orange to brown. So these curves first fold the highlights in under paper
# white, which is 0.58 of a PQ signal and 0.75 of an HLG one, and leave the lower tones alone.
_KNEES = {
    _PQ: "0/0 0.5/0.5 0.54/0.54 0.58/0.555 0.75/0.582 1/0.6",
    _HLG: "0/0 0.6/0.6 0.67/0.67 0.75/0.705 1/0.76",
}
HDR_TRANSFERS = tuple(_KNEES)


def needs_mapping(frame: Any) -> bool:
    return frame.color_trc in HDR_TRANSFERS or frame.color_primaries in _WIDE_PRIMARIES


class ToneMapper:
    """Keep one for a whole video: FFmpeg takes seconds to build its colour table, at the first frame."""

    def __init__(self) -> None:
        import av.filter

        self._graph, self._to_rgb = av.filter.Graph(), av.video.reformatter.VideoReformatter()
        self._is_configured = False

    def __call__(self, frame: Any, width: int, height: int) -> np.ndarray:
        """Returns the frame as 8-bit RGB. Every call must ask for the same size."""
        rgb = self._to_rgb.reformat(frame, width, height, "gbrp16le", dst_color_range="JPEG")
        if not self._is_configured:
            self._configure(rgb)
        self._graph.push(rgb)
        return self._graph.pull().to_ndarray()

    def _configure(self, frame: Any) -> None:
        add, size = self._graph.add, f"{frame.width}x{frame.height}"
        steps = [add("buffer", video_size=size, pix_fmt="gbrp16le", time_base="1/1", range="pc")]
        if knee := _KNEES.get(frame.color_trc):
            steps.append(add("curves", all=knee, interp="pchip"))
        steps.append(
            add("scale", out_transfer="bt709", out_primaries="bt709", intent="relative_colorimetric")
        )
        self._graph.link_nodes(*steps, add("format", "rgb24"), add("buffersink")).configure()
        self._is_configured = True


def apply_tone_mapping(image: Image.Image, primaries: int, transfer: int) -> Image.Image:
    """Tone-maps a still RGB image with these H.273 primaries and transfer function."""
    require_extra("av", "video", "tone-mapping a PQ or HLG photo")
    import av

    frame = av.VideoFrame.from_image(image)
    frame.color_primaries, frame.color_trc = primaries, transfer
    return Image.fromarray(ToneMapper()(frame, *image.size))
