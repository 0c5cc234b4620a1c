"""Measures `find` on seeded clips, and its overhead on an hour with one brief event."""

import argparse
import random
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import vabs_fast
from vabs_fast.detectors.registry import get_detector
from vabs_fast.evaluate.generators.needles import pick_sprites
from vabs_fast.evaluate.generators.seeds import Seeds, list_photos
from vabs_fast.evaluate.generators.visits import Footage, generate_visits
from vabs_fast.media import open_video, read_image
from vabs_fast.pipelines.video.thumbnails import Thumbnails

SIZE, SECONDS, HOUR = (640, 360), 36, 3600


def is_near(span, other):
    return all(abs(a - b) <= 1 for a, b in zip(span, other, strict=True))


def measure_spans(reasoner, footage, clip, name):
    """Print the expected and the found spans, and return the counts."""
    before = reasoner.backend.usage.views
    drawn, found = footage.list_spans(name), sorted(match.span for match in reasoner.find(clip, name))
    views = reasoner.backend.usage.views - before
    print(
        f"  {name}: drawn {[(round(a, 1), round(b, 1)) for a, b in drawn]}, found {found}, {views} new views"
    )
    if not drawn:
        return Counter({"absent objects": 1, "of those, with no match": not found, "views": views})
    hits = sum(any(is_near(span, other) for other in found) for span in drawn)
    false_positives = sum(not any(a < end and start < b for start, end in drawn) for a, b in found)
    return Counter(
        {
            "spans": len(drawn),
            "of those, within 1 s": hits,
            "false positives": false_positives,
            "views": views,
        }
    )


def run_seeded_clips(reasoner, photos, seeds, pan=0, is_brief=False):
    """In each clip two objects appear from zero to three times, and two absent ones are queried too."""
    totals = Counter()
    for number, name, rng in seeds.iter_items():
        sprites, photo = pick_sprites({}, set(), rng), read_image(rng.choice(photos)).to_pil()
        counts = (3 - number % 4, rng.randrange(4))
        visits = [
            v
            for s, n in zip(sprites, counts, strict=False)
            for v in generate_visits(s, n, SECONDS, SIZE, rng)
        ]
        if is_brief:
            visits = [visit._replace(end=visit.start + rng.uniform(0.5, 1)) for visit in visits]
        footage = Footage(photo, tuple(visits), SECONDS, SIZE, pan=pan)
        print(name)
        clip = footage.draw()
        for sprite in sprites[:4]:
            totals.update(measure_spans(reasoner, footage, clip, sprite.name))
    print(("Panning" if pan else "Fixed") + (", brief:" if is_brief else ":"), dict(totals))


def run_hour_clip(reasoner, photos, rng):
    """The target appears for 1 s, and another object appears twice."""
    target, other, *_ = pick_sprites({}, set(), rng)
    (brief,) = generate_visits(target, 1, HOUR, SIZE, rng)
    visits = (brief._replace(end=brief.start + 1), *generate_visits(other, 2, HOUR, SIZE, rng))
    footage = Footage(read_image(rng.choice(photos)).to_pil(), visits, HOUR, SIZE)
    clip = footage.draw()
    video, seconds = open_video(clip), Counter()
    with ExitStack() as patches:
        for stage, owner, names in (
            ("model", reasoner.backend, ("score", "score_with_attention", "generate")),
            ("model", get_detector("auto", reasoner.backend.device), ("detect_objects",)),
            ("decoding", video, ("frame_at", "read_thumbnail", "list_keyframes", "list_static_intervals")),
            ("decoding", Thumbnails, ("load_thumbnails",)),
        ):
            for name in names:
                patches.enter_context(
                    patch.object(owner, name, time_calls(getattr(owner, name), seconds, stage))
                )
        time_calls(measure_spans, seconds, "total")(reasoner, footage, video, target.name)
    ratio = seconds["total"] / (seconds["model"] + seconds["decoding"])
    print("CPU seconds:", {stage: round(value, 1) for stage, value in seconds.items()}, f"ratio {ratio:.2f}")
    assert ratio <= 2


def time_calls(function, seconds, stage):
    """Return `function`, with the CPU time of each call added to `seconds[stage]`."""

    def call_timed(*arguments):
        start = time.process_time()
        result = function(*arguments)
        seconds[stage] += time.process_time() - start
        return result

    return call_timed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a directory of backgrounds")
    parser.add_argument("--fixed", type=int, default=20, help="clips from a fixed camera")
    parser.add_argument("--panning", type=int, default=20, help="clips from a panning camera")
    parser.add_argument("--brief", type=int, default=10, help="fixed-camera clips with 0.5 s to 1 s events")
    parser.add_argument("--brief-panning", type=int, default=10, help="panning clips with such events")
    parser.add_argument("--hours", type=int, default=1)
    parser.add_argument("--split", default="report")
    parser.add_argument("--model")
    arguments = parser.parse_args()
    reasoner, split = vabs_fast.load(arguments.model), arguments.split
    photos = Seeds(split).select_files(list_photos(arguments.photos))
    for number in range(arguments.hours):
        run_hour_clip(reasoner, photos, random.Random(f"{split}/hour/{number}"))
    run_seeded_clips(reasoner, photos, Seeds(split, 0, arguments.fixed))
    run_seeded_clips(reasoner, photos, Seeds(split, 2, arguments.brief), is_brief=True)
    run_seeded_clips(reasoner, photos, Seeds(split, 1, arguments.panning), pan=2)
    run_seeded_clips(reasoner, photos, Seeds(split, 3, arguments.brief_panning), pan=2, is_brief=True)


if __name__ == "__main__":
    main()
