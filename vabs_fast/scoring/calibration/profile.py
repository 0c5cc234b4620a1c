"""A model's calibration profile, and its file."""

import json
import logging
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from vabs_fast.backends.base import AttentionHead, Backend, InspectableBackend
from vabs_fast.utils.filesystem import (
    get_cache_directory,
    get_data_directory,
    translate_write_errors,
    write_atomically,
)

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MIN_FOCUS_RANGE = 1.3
SHIPPED_DIRECTORY = Path(__file__).with_name("profiles")


class Scale(NamedTuple):
    """A signal's median values for absent and present targets."""

    absent: float
    present: float


_DEFAULT_EVIDENCE_SCALE = Scale(-1.5, 2.0)  # A clear Yes passes the thresholds, and a clear No does not.


@dataclass(frozen=True)
class Profile:
    """A field is empty if it was not measured, or if it failed its check on held-out scenes."""

    heads: tuple[AttentionHead, ...] = ()  # those that attend from a word to the object that it names
    evidence: Scale | None = None  # of the observer's log-odds
    focus: Scale | None = None  # of `measure_focus`

    @property
    def is_empty(self) -> bool:
        return self == Profile()

    def normalize_evidence(self, log_odds: float) -> float:
        """Map `log_odds` to a scale on which 0 is a typical absent target and 1 a typical present one."""
        absent, present = self.evidence or _DEFAULT_EVIDENCE_SCALE
        return (log_odds - absent) / (present - absent)

    def normalize_focus(self, focus: float) -> float:
        """Like `normalize_evidence`, but a narrow scale is widened around its midpoint.

        Focus is a log-probability, so it is about equally noisy in every model. Dividing by a narrow range
        would give it the most weight in the models where it is least informative.
        """
        assert self.focus
        absent, present = self.focus
        return 0.5 + (focus - (absent + present) / 2) / max(present - absent, _MIN_FOCUS_RANGE)

    def compute_digest(self, policy: object) -> str:
        """Return a digest of all the fitted values that the default mode's answers depend on."""
        return blake3(repr((self, policy)).encode()).hexdigest()[:8]


def get_heads(backend: Backend) -> tuple[AttentionHead, ...]:
    return tuple(backend.heads) if isinstance(backend, InspectableBackend) else ()


def get_profile_directory(is_persistent: bool) -> Path:
    """The results of `vabs calibrate` are persistent. Those of a first use are regenerated if deleted."""
    return get_data_directory("profiles") if is_persistent else get_cache_directory("profiles")


def list_profile_directories() -> tuple[Path, ...]:
    """Return the search path of profiles and policies, by descending precedence."""
    return (
        get_profile_directory(is_persistent=True),
        get_profile_directory(is_persistent=False),
        SHIPPED_DIRECTORY,
    )


def get_profile_path(backend: Backend, is_partial: bool = False, is_persistent: bool = False) -> Path:
    """A complete profile is keyed by the weights, and an endpoint's by its description.

    A partial one is keyed by both, because its failed checks may pass in another dtype or on another device.
    """
    name = blake3(backend.describe().encode()).hexdigest()[:16]
    if isinstance(backend, InspectableBackend):
        name = f"{backend.fingerprint}-{name}" if is_partial else backend.fingerprint
    return get_profile_directory(is_persistent) / f"{name}.json"


def load_profile(backend: Backend) -> Profile | None:
    """Return the user's profile for `backend`, or else a shipped one. Empty profiles are skipped."""
    heads = set(get_heads(backend))
    names = dict.fromkeys(get_profile_path(backend, is_partial).name for is_partial in (True, False))
    paths = (directory / name for directory in list_profile_directories() for name in names)
    for file in filter(Path.is_file, paths):
        try:
            if not (profile := _parse_profile(json.loads(file.read_bytes()), heads)).is_empty:
                return profile
        except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            log.warning("Ignoring the calibration profile %s: %s", file, error)
    return None


def _parse_profile(stored: dict, known_heads: set[AttentionHead]) -> Profile:
    if stored["format_version"] != FORMAT_VERSION:
        raise ValueError(f"format_version={stored['format_version']} is from a later release")
    scales = stored["evidence"], stored["focus"]
    evidence, focus = (Scale(*map(float, values)) if values else None for values in scales)
    if not all(-math.inf < scale.absent < scale.present < math.inf for scale in (evidence, focus) if scale):
        raise ValueError("a scale's absent value must be below its present value")
    if not known_heads:  # The same weights may run on a backend that cannot read attention.
        return Profile(evidence=evidence)
    return Profile(_parse_heads(stored["heads"], known_heads), evidence, focus)


def _parse_heads(stored: list, known_heads: set[AttentionHead]) -> tuple[AttentionHead, ...]:
    heads = tuple(dict.fromkeys((int(layer), int(head)) for layer, head in stored))
    if not known_heads.issuperset(heads):
        raise ValueError("it names a head that the model does not have")
    return heads


def save_profile(
    profile: Profile, backend: Backend, is_partial: bool = False, is_persistent: bool = False
) -> Path:
    text = json.dumps({"format_version": FORMAT_VERSION, **asdict(profile)}) + "\n"
    with translate_write_errors(path := get_profile_path(backend, is_partial, is_persistent)):
        write_atomically(path, lambda temporary_path: temporary_path.write_text(text))
        if (partial_path := get_profile_path(backend, is_partial=True, is_persistent=is_persistent)) != path:
            partial_path.unlink(missing_ok=True)
    return path
