"""Long clips in which one object shows for a few seconds."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from vabs_fast.errors import require_extra
from vabs_fast.evaluate.generators.needles import Placed, build_question, position_sprites
from vabs_fast.evaluate.generators.seeds import Seeds, list_photos
from vabs_fast.evaluate.item import Item
from vabs_fast.media import read_image
from vabs_fast.media.shapes import COLOURS, SHAPES, Shape

KINDS = ("text", "colour")
SIZE, RATE, SECONDS, EVENT_SECONDS = (960, 540), 2, 120, 5
_SCALE = (0.08, 0.11)


@dataclass(frozen=True)
class Clip:
    """The camera pans over a photo. The first object is the brief one; the others stay."""

    directory: Path = field(repr=False)
    photo: str
    objects: tuple[Placed, ...]
    start: int  # This is the index of the event's first frame.

    def draw(self) -> bytes:
        import av

        (width, height), count = SIZE, RATE * SECONDS
        ground = ImageOps.fit(read_image(self.directory / self.photo).to_pil(), (width + 2 * count, height))
        usual, with_event = Image.new("RGBA", SIZE), Image.new("RGBA", SIZE)
        for layer, objects in ((usual, self.objects[1:]), (with_event, self.objects)):
            for placed in objects:
                placed.paste_on(layer)
        with av.open(file := io.BytesIO(), "w", "mp4") as container:
            stream = container.add_stream("libx264", RATE, {"preset": "ultrafast", "g": "10", "threads": "1"})
            stream.codec_context.width, stream.codec_context.height = SIZE
            for index in range(count):
                frame = ground.crop((2 * index, 0, 2 * index + width, height))
                layer = with_event if 0 <= index - self.start < RATE * EVENT_SECONDS else usual
                frame.paste(layer, mask=layer)
                container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(frame))))
            container.mux(stream.encode())
        return file.getvalue()


def make_events(directory: Path, seeds: Seeds) -> Iterator[Item]:
    require_extra("av", "video", "making clips")
    photos = list_photos(directory)
    for number, name, rng in seeds.iter_items():
        kind, photo = KINDS[number % len(KINDS)], rng.choice(photos).relative_to(directory).as_posix()
        sprites = map(Shape, rng.sample(SHAPES, len(SHAPES)), rng.sample(sorted(COLOURS), len(COLOURS)))
        placed = position_sprites(list(sprites), kind, SIZE, _SCALE, rng)
        question, options, _ = build_question(kind, placed)
        order = rng.sample(options, len(options))
        start = rng.randrange(RATE * (SECONDS - EVENT_SECONDS))
        yield Item(
            id=name,
            image=Clip(directory, photo, tuple(placed), start),
            question=question,
            orders=(tuple(order),),
            expected=(order.index(options[0]),),
            category=kind,
            targets=(placed[0].sprite.name,),
            span=(start / RATE, start / RATE + EVENT_SECONDS),
        )
