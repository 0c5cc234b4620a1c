"""The errors that a caller can act on. Each message is one line that names the cause."""

import unicodedata
from importlib.util import find_spec


class VabsError(Exception):
    """The base class of every error that the package raises on purpose."""


class InputError(VabsError, ValueError):
    """An invalid image, text, option or model name."""


class ModelError(VabsError, RuntimeError):
    """The model failed to run, or its output is unusable."""


class TimedOut(VabsError, TimeoutError):
    """A call exceeded its `timeout`. The only argument is that limit, in seconds."""

    def __str__(self) -> str:
        return f"there was no result within the timeout of {self.args[0]:g} s"


def sanitize_text(text: str) -> str:
    """Replace control characters, so that text from a file or a server cannot send escape codes."""
    return "".join(c if c.isprintable() or _is_safe_whitespace(c) else "\ufffd" for c in text)


def _is_safe_whitespace(character: str) -> bool:
    return character in "\n\t" or unicodedata.category(character) == "Zs"


def describe_import_error(error: ImportError) -> str:
    """Format another library's import error as one line that says what to install."""
    cause = " ".join(str(error).split())
    if isinstance(error, ModuleNotFoundError) and error.name:
        return f"{cause}: pip install {error.name.partition('.')[0]}"
    return cause


def require_extra(module: str, extra: str, purpose: str, package: str = "") -> None:
    if find_spec(module) is None:
        package = package or module
        raise InputError(f"{purpose} needs {package}: pip install {package}, or vabs_fast's [{extra}] extra")
