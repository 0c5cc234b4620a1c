"""The data that the pages' scripts render: an answer, its evidence and its search.

Images are encoded here, because a browser would show a rotated, transparent or wide-gamut file differently
from the model's input.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from PIL import Image

from vabs_fast.errors import InputError
from vabs_fast.media import Media, Picture, Video, are_pages, describe_position, get_picture
from vabs_fast.media.drawing import encode_data_url, shrink_picture
from vabs_fast.pipelines.video.timeline import SampledFrames
from vabs_fast.result import Match, Result, Solution
from vabs_fast.search.node import Node, get_best_node
from vabs_fast.web import evidence
from vabs_fast.web.evidence import EvidenceRegion

type Json = dict[str, Any]
type _NodeImages = Iterator[tuple[int, Image.Image]]  # each with its node's index in the trace

_PICTURE_SIDE, _STEP_SIDE, _SOLUTION_SIDE = 1400, 640, 4000
_MAX_LIST_PIXELS = 16_000_000  # The images of one list share this budget.
_MAX_STEP_IMAGES = 400
_MAX_TRACE_PICTURES = 24  # the pages or frames that a trace embeds for its viewer
_MAX_TRACE_PIXELS = 40_000_000  # Past this total, a trace's remaining pictures have `_PICTURE_SIDE`.
_MAX_UNMARKED_PICTURES = 4  # the images or pages that are shown when there is no box


def build_contents(result: Result | Solution, media: Media, filenames: Sequence[str] = ()) -> Json:
    positions = [result.place, *result.found_in.values()] if isinstance(result, Result) else [0]
    if not isinstance(media, Video) and not all(position in range(len(media)) for position in positions):
        raise InputError("the result is of a video or of more images: pass all the media of its question")
    if (size := get_picture(media, positions[0]).size) != result.image_size:
        raise InputError(f"the result is of a {result.image_size} image, and this one is {size}")
    return _describe_input(media, filenames) | (
        _build_result_contents(result, media)
        if isinstance(result, Result)
        else _build_solution_contents(result, media)
    )


def build_trace_contents(result: Result | Solution, media: Media, filenames: Sequence[str]) -> Json:
    """Add the pictures that the live page's viewer would fetch from the server."""
    contents = build_contents(result, media, filenames)
    embedded = [*contents["pictures"], *contents.get("searched_pictures", ())]
    complete_positions = {picture["place"] for picture in embedded if picture["scale"] == 1}
    positions = list_trace_positions([picture["place"] for picture in embedded])
    missing_positions = [position for position in positions if position not in complete_positions]
    return contents | {"source_pictures": serialize_source_pictures(media, missing_positions)}


def build_match_contents(
    object_name: str,
    matches: Sequence[Match],
    media: Media,
    filenames: Sequence[str],
    model: str,
    seconds: float,
) -> Json:
    """Matches are numbered in page or time order. Those of one picture stay in order of confidence."""
    ordered = sorted(matches, key=lambda match: match.span[0] if match.span else match.place)
    return {
        **_describe_input(media, filenames),
        **_build_evidence(media, evidence.list_match_regions(ordered), _list_first_positions(media)),
        "question": f"Find all: {object_name}",
        "answer": f"{len(matches)} found" if matches else "",
        "missing": [] if matches else [object_name],
        "is_confidence_fitted": all(match.is_confidence_fitted for match in matches),
        "model": model,
        "stats": {"seconds": seconds},
    }


def build_preview(media: Media, filenames: Sequence[str]) -> Json:
    """Return the first pictures of `media`, and a one-line summary."""
    preview = _describe_input(media, filenames) | _build_evidence(media, [], _list_first_positions(media))
    size = "{} \u00d7 {} pixels".format(*preview["pictures"][0]["size"])
    if isinstance(media, Video):
        return preview | {"summary": f"A video of {media.duration:.1f} s, {size}"}
    return preview | {"summary": f"{len(media)} {preview['picture_noun']}s" if len(media) > 1 else size}


def list_trace_positions(shown_positions: Sequence[float]) -> list[float]:
    """Return the pictures to embed at full resolution. Traces are shared, so unshown pages are excluded."""
    return list(dict.fromkeys(shown_positions))[:_MAX_TRACE_PICTURES]


def serialize_source_pictures(
    media: Media, positions: Sequence[float], max_pixels: float = _MAX_TRACE_PIXELS
) -> list[Json]:
    """Return the pictures at full resolution, until their total reaches `max_pixels`."""
    serialized = []
    for position in positions:
        picture = get_picture(media, position)
        pixel_count = math.prod(picture.size)
        side = max(picture.size) * math.sqrt(max(0, max_pixels) / pixel_count)
        max_side = int(min(max(side, _PICTURE_SIDE), evidence.MAX_JPEG_SIDE))
        serialized.append(_serialize_picture(media, position, picture, max_side))
        max_pixels -= pixel_count
    return serialized


def _describe_input(media: Media, filenames: Sequence[str]) -> Json:
    """The page labels a picture by its index, which is its page number only in a whole document."""
    pictures = () if isinstance(media, Video) else media
    is_whole_document = are_pages(media) and all(
        picture.page and picture.page.number == number for number, picture in enumerate(pictures, 1)
    )
    return {
        "filenames": list(filenames),
        "duration": media.duration if isinstance(media, Video) else None,
        "picture_count": len(pictures) or None,
        "picture_noun": "page" if is_whole_document else "image",
    }


def _list_first_positions(media: Media) -> Sequence[float]:
    return (
        media.list_even_times(1) if isinstance(media, Video) else range(len(media))[:_MAX_UNMARKED_PICTURES]
    )


def _list_unmarked_positions(result: Result, media: Media) -> Sequence[float]:
    """Return the pictures to show if `result` has no box. `place` is 0 for an answer about all of them."""
    has_few_pictures = not isinstance(media, Video) and len(media) <= _MAX_UNMARKED_PICTURES
    is_about_all = bool(result.missing) or result.place == 0
    return _list_first_positions(media) if has_few_pictures and is_about_all else [result.place]


def _build_evidence(
    media: Media, regions: Sequence[EvidenceRegion], unmarked_positions: Sequence[float]
) -> Json:
    """Return the crops and their pictures. Without `regions`, the pictures are at `unmarked_positions`."""
    positions = list(dict.fromkeys(region.place for region in regions)) or unmarked_positions
    return {
        "pictures": _serialize_pictures(media, positions, _PICTURE_SIDE),
        "regions": evidence.serialize_regions(media, regions),
    }


def serialize_turns(result: Result) -> list[Json]:
    turns = zip(result.to_dict(trace=False)["turns"], result.turns, strict=True)
    return [fields | {"images": list(map(encode_data_url, step.previews))} for fields, step in turns]


def _build_result_contents(result: Result, media: Media) -> Json:
    # The picture at `result.place` comes first, and the others follow in page or time order.
    regions = sorted(
        evidence.list_result_regions(result), key=lambda region: (region.place != result.place, region.place)
    )
    fields = result.to_dict(trace=False) | _build_evidence(
        media, regions, _list_unmarked_positions(result, media)
    )
    steps = [asdict(node) for node in result.trace]
    rendered = _select_rendered_nodes(result.trace)
    boxes = {index: node for index, node in rendered.items() if node.span is None}
    spans = {index: node.span for index, node in rendered.items() if node.span}
    for index, node in boxes.items():
        steps[index]["box"] = node.state
    side = _compute_side(len(rendered), _STEP_SIDE)
    for index, image in (*_render_boxes(media, boxes, side), *_render_spans(media, spans, side)):
        steps[index]["image"] = encode_data_url(image, side)
    unlisted_positions = {node.place for node in boxes.values()} - {
        picture["place"] for picture in fields["pictures"]
    }
    return fields | {
        "turns": serialize_turns(result),
        "searches": _group_steps(result.trace, steps),
        "searched_pictures": _serialize_pictures(media, sorted(unlisted_positions), _STEP_SIDE),
    }


def _build_solution_contents(solution: Solution, media: Media) -> Json:
    fields = solution.to_dict(trace=False) | _build_evidence(media, [], [0])
    fields |= {"question": solution.task, "answer": solution.text, "solution": None}
    steps = [asdict(node) for node in solution.trace]
    if solution.searched:
        fields["solution"] = encode_data_url(solution.draw(), _SOLUTION_SIDE)
        nodes = _select_rendered_nodes(solution.trace)
        for index, node in nodes.items():
            steps[index]["image"] = encode_data_url(
                solution.searched.draw(node), _compute_side(len(nodes), _STEP_SIDE)
            )
    return fields | {"searches": _group_steps(solution.trace, steps)}


def _select_rendered_nodes(trace: Sequence[Node]) -> dict[int, Node]:
    """Return the nodes that get an image, by index in `trace`. Over the limit, pruned nodes are omitted."""
    return dict(sorted(enumerate(trace), key=lambda entry: entry[1].rank is None)[:_MAX_STEP_IMAGES])


def _group_steps(trace: Sequence[Node], steps: Sequence[Json]) -> list[Json]:
    """Group `steps` by target and level, and mark the path to each target's best node."""
    targets = dict.fromkeys(node.target for node in trace)
    best = {target: get_best_node([node for node in trace if node.target == target]) for target in targets}
    levels: dict[str, dict[int, list[Json]]] = {target: defaultdict(list) for target in targets}
    for node, step in zip(trace, steps, strict=True):
        best_node = best[node.target]
        is_chosen = (
            best_node is not None and node.rank is not None and best_node.path[: len(node.path)] == node.path
        )
        levels[node.target][node.depth].append(step | {"is_chosen": is_chosen})
    return [{"target": target, "levels": list(each.values())} for target, each in levels.items()]


def _compute_side(count: int, max_side: int) -> int:
    return min(max_side, math.isqrt(_MAX_LIST_PIXELS // max(1, count)))


def _serialize_pictures(media: Media, positions: Sequence[float], max_side: int) -> list[Json]:
    side = _compute_side(len(positions), max_side)
    return [_serialize_picture(media, position, get_picture(media, position), side) for position in positions]


def _serialize_picture(media: Media, position: float, picture: Picture, max_side: int) -> Json:
    return {
        "place": position,
        "where": describe_position(media, position),
        "size": picture.size,
        "scale": min(1, max_side / max(picture.size)),
        "image": encode_data_url(shrink_picture(picture, max_side)),
    }


def _render_boxes(media: Media, nodes: dict[int, Node], side: int) -> _NodeImages:
    """Decode each page or frame only once."""
    for position in {node.place for node in nodes.values()}:
        picture = get_picture(media, position)
        for index, node in nodes.items():
            if node.place == position:
                yield index, shrink_picture(picture, side, picture.validate_box(node.state))


def _render_spans(media: Media, spans: dict[int, tuple[float, float]], side: int) -> _NodeImages:
    """Render each span as the model's input: its first and last frames in one image."""
    if isinstance(media, Video) and spans:
        milliseconds = [[round(1000 * time) for time in span] for span in spans.values()]
        views = SampledFrames(media, None, None, lambda _: (side, side)).views(milliseconds)
        yield from zip(spans, (view.to_pil() for view in views), strict=True)
