"""The architectures of the native engine, by transformers' `model_type`.

The text config must also pass `Decoder.supports_config`.
"""

from vabs_fast.models.base import Architecture
from vabs_fast.models.internvl import InternVL
from vabs_fast.models.qwen2_5_vl import Qwen25VL
from vabs_fast.models.qwen3_vl import Qwen3VL
from vabs_fast.models.smolvlm import SmolVLM

ARCHITECTURES: dict[str, type[Architecture]] = {
    "idefics3": SmolVLM,
    "smolvlm": SmolVLM,
    "qwen3_vl": Qwen3VL,
    "qwen2_5_vl": Qwen25VL,
    "internvl": InternVL,
}
