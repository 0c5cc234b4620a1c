"""lmms-eval imports this at every start, so it must not import torch."""

from typing import Any


def build_manifest() -> Any:
    from lmms_eval.models.registry_v2 import ModelManifest

    module = "vabs_fast.integrations.lmms_eval"
    return ModelManifest("vabs", simple_class_path=f"{module}.SimpleVabs", chat_class_path=f"{module}.Vabs")
