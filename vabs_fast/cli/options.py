"""The options that several commands share."""

import functools
import inspect
import json
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from annotated_types import Ge
from typer import Argument, Option

from vabs_fast.config import PRESETS, Config
from vabs_fast.errors import InputError
from vabs_fast.utils.overrides import override_fields
from vabs_fast.utils.validation import validate_value

if TYPE_CHECKING:
    from vabs_fast.reasoner import Reasoner


def _build_seconds_option(name: str, description: str) -> Any:
    """Typer's `min` would accept NaN."""

    def parse_seconds(text: str) -> float:
        return validate_value(name, float(text), Annotated[float, Ge(0)])

    return Option(parser=parse_seconds, metavar="SECONDS", help=description)


InputFiles = Annotated[list[Path] | None, Argument(help="Images, PDFs, or one video.", readable=False)]
Mode = Annotated[
    str, Option(help="auto, search, direct for a single pass, or agent for a model that calls tools.")
]
ModelName = Annotated[str | None, Option(help="A hub name or a directory. Default: chosen for the device.")]
BaseUrl = Annotated[str | None, Option(help="An OpenAI-compatible endpoint that serves the model.")]
ExtraBody = Annotated[
    Any, Option(parser=json.loads, metavar="JSON", help="Fields to add to each request to an endpoint.")
]
TracePath = Annotated[Path | None, Option("--trace", help="Save a page that shows each step here, as .html.")]
BeamWidth = Annotated[int | None, Option(help="Crops kept at each level. Default: 3.")]
Depth = Annotated[int | None, Option(help="Levels of zoom. Default: from the image's size.")]
DetectorName = Annotated[
    str | None, Option(help="The object detector: a hub name, a directory, or none. Default: OWL-ViT.")
]
Preset = Annotated[str, Option(help=f"One of {', '.join(PRESETS)}.")]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help="A field of Config, as in frames=16.")
]
CacheBytes = Annotated[int | None, Option(min=1, help="Memory for cached keys, values and image features.")]
JsonFlag = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on stdout.")]
AnswerOptions = Annotated[list[str] | None, Option("--option", help="A possible answer; repeat for each.")]
SchemaOption = Annotated[
    str | None, Option("--schema", metavar="FILE|JSON", help="A JSON Schema for the answer, or its file.")
]
CropsDirectory = Annotated[
    Path | None, Option("--crops", metavar="DIRECTORY", help="Save each box here, at full resolution.")
]
OutputDirectory = Annotated[Path, Option("--out", help="A new directory. A rerun resumes the work in it.")]
Timeout = Annotated[float | None, _build_seconds_option("--timeout", "Seconds after which a question fails.")]
Effort = Annotated[str, Option(help="low, medium or high: how much time auto spends on an uncertain answer.")]
LatencyBudget = Annotated[
    float | None,
    _build_seconds_option("--latency-budget", "Seconds after which auto returns its best answer so far."),
]
StartTime = Annotated[float | None, Option(help="The timestamp in a video at which to start, in seconds.")]
EndTime = Annotated[float | None, Option(help="The timestamp in a video at which to end, in seconds.")]
Seed = Annotated[int, Option(min=0, max=2**31, help="The random seed.")]
ItemLimit = Annotated[int | None, Option(min=1, help="The maximum number of items, from the first.")]
ItemCount = Annotated[int, Option(min=1, max=1_000_000, help="The number of items to generate.")]
RetryFailedFlag = Annotated[bool, Option("--retry-failed", help="Run the failed items again.")]
WorkerCount = Annotated[int | None, Option(min=1, max=1024, help="Models to run at once, through Ray.")]
RayAddress = Annotated[str | None, Option(help="A running Ray cluster, as HOST:PORT or auto.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1, ... Default: CUDA if it is available.")]
KvDtype = Annotated[str | None, Option(help="bfloat16 or float8, for a KV cache that holds more tokens.")]
Dtype = Annotated[
    str | None,
    Option(
        help="float32, bfloat16, float16, int16, mixed, int8 or float8. "
        "Default: the fastest that is as accurate as bfloat16."
    ),
]


@dataclass(frozen=True)
class ModelOptions:
    """The arguments of `load`, as options."""

    model: ModelName = None
    base_url: BaseUrl = None
    extra_body: ExtraBody = None
    device: Device = None
    dtype: Dtype = None
    kv_dtype: KvDtype = None
    cache_bytes: CacheBytes = None

    def load(self) -> "Reasoner":
        from vabs_fast.reasoner import load

        return load(**asdict(self))


@dataclass(frozen=True)
class SearchOptions:
    """The options that build a `Config`."""

    beam_width: BeamWidth = None
    depth: Depth = None
    preset: Preset = "default"
    detector: DetectorName = None
    setting: Overrides = None

    def config(self) -> Config:
        values: dict[str, Any] = {} if self.detector is None else {"detector": self.detector}
        for name, _, text in (setting.partition("=") for setting in self.setting or ()):
            try:
                values[name] = json.loads(text)
            except (ValueError, RecursionError):
                values[name] = text.split(",") if name.endswith("_words") else text
        return override_fields(Config.preset(self.preset), values).override_beam(self.beam_width, self.depth)


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Expose the fields of each dataclass parameter to Typer as options, and pass `command` the dataclass."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += inspect.signature(groups[name]).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        instances = {name: cls(*(values.pop(f.name) for f in fields(cls))) for name, cls in groups.items()}
        command(**values, **instances)

    vars(wrapper)["__signature__"] = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters])
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def read_schema(source: str | None) -> Any:
    """Parse the value of `--schema`: inline JSON if it starts with a brace, and otherwise a path."""
    if source is None:
        return None
    try:
        schema = json.loads(source if source.lstrip().startswith("{") else Path(source).read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {source}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"the schema is not JSON: {error}") from None
    if schema is None:
        raise InputError(f"{source} contains null instead of a schema")
    return schema


def parse_grid(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"\s*(\d{1,4})\s*(?:[xX\u00d7,]\s*(\d{1,4})\s*)?", text)):
        raise InputError(f"--grid is rows and columns, as 4x5, or one number for a square, not {text!r}")
    return int(match[1]), int(match[2] or match[1])
