"""Takes a checkpoint's exact wording from its authors' Python files. They are parsed, and never run."""

import ast
from collections.abc import Iterable, Iterator
from pathlib import Path

from vabs_fast.errors import InputError

_MAX_BYTES = 1 << 20
_CONSTANTS = ("system_prompt", "guideline")
_ENDINGS = "TYPE_TEMPLATE"  # This dict holds a last sentence for each type of question.
# The function that runs a tool has one of these in its name.
_TOOL_OF_FUNCTION = {
    "zoom_in": "crop_image",
    "path_tracer": "PathTracer",
    "FrameAt": "FrameAt",
    "VideoClip": "VideoClip",
    "select_frames": "VideoClip",
}
_FIELD_OF_SUFFIX = {"width": "{width}", "height": "{height}", "frames": "{count}"}


def read_prompt_files(paths: Iterable[str]) -> dict[str, str]:
    """Returns each prompt by its name, each ending by its type, and each observation by its tool's name."""
    texts: dict[str, str] = {}
    for path in map(Path, paths):
        try:
            if path.stat().st_size > _MAX_BYTES:
                raise ValueError(f"it is larger than {_MAX_BYTES} bytes")
            found = dict(_read_texts(ast.parse(path.read_bytes())))
            "".join(found.values()).encode()  # No tokenizer takes an escape for half a character.
        except (OSError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise InputError(f"cannot read {path} as a Python file of prompts: {error}") from None
        if not found:
            raise InputError(f"{path} sets no system_prompt or guideline, and holds no tool's observation")
        texts |= found
    return texts


def _read_texts(module: ast.Module) -> Iterator[tuple[str, str]]:
    for node in ast.walk(module):
        match node:
            case ast.Assign([ast.Name(name)], ast.Constant(str(text))) if name in _CONSTANTS:
                yield name, text
            case ast.Assign([ast.Name(name)], ast.Dict() as endings) if name == _ENDINGS:
                for kind, value in _read_entries(endings):
                    if isinstance(value, ast.Constant) and kind not in _TOOL_OF_FUNCTION.values():
                        yield kind, str(value.value)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                tools = [tool for part, tool in _TOOL_OF_FUNCTION.items() if part in name]
                yield from ((tool, text) for tool in tools for text in _read_observations(node))


def _read_entries(node: ast.Dict) -> Iterator[tuple[str, ast.expr]]:
    for key, value in zip(node.keys, node.values, strict=True):
        if isinstance(key, ast.Constant):
            yield str(key.value), value


def _read_observations(function: ast.AST) -> Iterator[str]:
    """A tool returns a dict whose "obs" is an f-string and then its images. This yields a format string."""
    for node in ast.walk(function):
        if isinstance(node, ast.Dict) and (sentence := dict(_read_entries(node)).get("obs")):
            if isinstance(sentence, ast.BinOp):
                sentence = sentence.left
            pieces = sentence.values if isinstance(sentence, ast.JoinedStr) else [sentence]
            yield "".join(map(_format_piece, pieces)).removesuffix("<image>")


def _format_piece(piece: ast.expr) -> str:
    match piece:
        case ast.Constant(str(text)):
            return text.replace("{", "{{").replace("}", "}}")
        case ast.FormattedValue(ast.Name(name)) if (suffix := name.rpartition("_")[2]) in _FIELD_OF_SUFFIX:
            return _FIELD_OF_SUFFIX[suffix]
    raise ValueError(f"the observation on line {piece.lineno} holds more than a size and a count of frames")
