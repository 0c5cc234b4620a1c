"""The handler of `/v1/find`."""

from pydantic import BaseModel, ConfigDict

from vabs_fast.parsing.question import validate_text
from vabs_fast.server.handler import Channel, Handler, Json, ServerState, parse_body
from vabs_fast.server.protocol import Text
from vabs_fast.server.uploads import Files, read_uploads
from vabs_fast.utils.profiling import Profiler
from vabs_fast.web import evidence


class _FindBody(BaseModel):
    model_config = ConfigDict(extra="forbid")

    files: Files
    thing: Text
    crops: bool = False


class FindHandler(Handler):
    def __init__(self, state: ServerState, body: bytearray) -> None:
        request = parse_body(_FindBody, body)
        self._state, self._include_crops = state, request.crops
        self._object_name = validate_text("the thing to find", request.thing)
        self._uploads = [file.decode_upload() for file in request.files]

    def run(self, channel: Channel) -> Json:
        reasoner, settings, metrics, _ = self._state
        media = read_uploads(self._uploads, settings.max_pixels)
        with Profiler(reasoner.backend.usage) as profiler:
            matches = reasoner.find(media, self._object_name, config=settings.config)
        metrics.record_stats(profiler.get_stats())
        response = {"matches": [match.to_dict() for match in matches]}
        if self._include_crops:
            response["crops"] = evidence.serialize_regions(media, evidence.list_match_regions(matches))
        return response
