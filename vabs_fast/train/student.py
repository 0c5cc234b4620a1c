"""The model being trained. Its vision encoder is frozen, and runs natively with a feature cache."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from vabs_fast.backends.base import Backend, Prompt, View
from vabs_fast.backends.factory import create_native_backend, load_backend
from vabs_fast.engine.batch import BatchPlan
from vabs_fast.engine.chat_template import Atom, ChatTemplate
from vabs_fast.engine.cuda_graph import GraphCache
from vabs_fast.engine.engine import PrefixEngine
from vabs_fast.engine.prefix_cache import PrefixCache
from vabs_fast.engine.sequence import Key, TokenSequence
from vabs_fast.engine.vision_encoder import VisionEncoder
from vabs_fast.errors import InputError
from vabs_fast.models import loader
from vabs_fast.models.adapters import adapts_only_linears, list_adapted_modules
from vabs_fast.models.weights import Weights
from vabs_fast.ops.dispatch import upload
from vabs_fast.ops.precision import Precision

_FEATURE_BYTES = 2 << 30


@dataclass(frozen=True)
class TrainingRow:
    """One tokenized conversation. It is not a tuple, which the trainer would unpack."""

    atoms: list[Atom]
    keys: list[Key]
    ids: list[int]
    loss_mask: list[bool]  # whether each id counts in the loss
    prompt_length: int


class Student:
    def __init__(self, name: str | None, precision: Precision, lora_rank: int) -> None:
        """If `name` is an adapter, continue training it. With `lora_rank=0`, train the whole decoder."""
        self.name, self.precision = loader.resolve_model_name(name, precision), precision
        name = os.path.abspath(self.name) if os.path.exists(self.name) else self.name
        with loader.translate_load_errors(self.name):
            base = loader.get_adapter_base(name) if lora_rank else None
            model, self.processor = loader.read_model(base or name, torch.float32)
        if (architecture := loader.find_unquantized_architecture(model)) is None:
            raise InputError(f"cannot train {self.name}: it is quantized, or not of a supported architecture")
        self.chat = ChatTemplate(self.processor, model.config.image_token_id)
        with torch.no_grad():
            self._architecture = architecture(
                model, self.processor, Weights(precision.of_tower, disposable=False)
            )
        self._decoder = model.get_decoder()
        token_bytes = (
            self._architecture.feature_layers * self._decoder.config.hidden_size * precision.dtype.itemsize
        )
        self.encoder = VisionEncoder(self._architecture, GraphCache(None), _FEATURE_BYTES // token_bytes)

        # Weights that are updated stay in 32 bits, where small steps are not rounded away.
        model.to(precision.dtype if lora_rank and precision.name == "bfloat16" else torch.float32)
        # The cast rounded its frequencies.
        self._decoder.rotary_emb = type(self._decoder.rotary_emb)(self._decoder.config)
        model.requires_grad_(False)
        # A plain function, so that copying the model does not copy the cache.
        model.base_model.forward = lambda rows, **_: SimpleNamespace(**self._forward(rows))
        model.accepts_loss_kwargs = True  # Tokens then have equal weight, however rows are batched.
        self.model = model
        if lora_rank:
            self.model = self._attach_adapter(name if base else None, lora_rank)
        else:
            # The trainer resumes by current parameter names, and silently skips legacy ones.
            model.save_pretrained = functools.partial(model.save_pretrained, save_original_format=False)
            self._decoder.requires_grad_(True)
            model.get_output_embeddings().requires_grad_(True)

    def _attach_adapter(self, adapter_path: str | None, rank: int) -> Any:
        from peft import LoraConfig, PeftModel, get_peft_model

        if adapter_path:
            model = PeftModel.from_pretrained(self.model, adapter_path, is_trainable=True, torch_device="cpu")
            # The feature cache would ignore an adapted vision encoder, and rollouts an adapted embedding.
            if list_adapted_modules(model) != list_adapted_modules(self._decoder) or not adapts_only_linears(
                model
            ):
                raise InputError(
                    f"{self.name} adapts more than the language model's linear layers: "
                    "give --lora-rank 0 to merge it"
                )
            return model
        prefix = next(name for name, module in self.model.named_modules() if module is self._decoder)
        return get_peft_model(
            self.model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=rf"{prefix}\..*_proj")
        )

    def get_resolution(self, view: View) -> tuple[int, int]:
        height, width = self.encoder.get_key(view).layout.size
        return width, height

    def tokenize_row(self, prompt: Prompt) -> TrainingRow:
        """Tokenize a conversation. Only generated turns count in the loss."""
        atoms, keys, ids, loss_mask, turn_ends = [], [], list[int](), list[bool](), []
        for turn_index, turn in enumerate(self.chat.encode_turns(prompt)):
            atoms += turn
            keys += (turn_keys := [self.encoder.get_key(a) if isinstance(a, View) else a for a in turn])
            ids += [id for key in turn_keys for id in ([key] if isinstance(key, int) else key.layout.ids)]
            loss_mask += [turn_index % 2 == 1] * (len(ids) - len(loss_mask))
            turn_ends.append(len(ids))
        if len(ids) > (limit := self._decoder.config.max_position_embeddings):
            raise InputError(f"conversation length {len(ids)} exceeds max_position_embeddings={limit}")
        return TrainingRow(atoms, keys, ids, loss_mask, turn_ends[0])

    @staticmethod
    def collate_rows(rows: Sequence[TrainingRow]) -> dict[str, Any]:
        """Return the inputs for TRL's fused head, which receives only the positions in the loss."""
        labels = torch.tensor(
            [[i for row in rows for i, is_target in zip(row.ids, row.loss_mask, strict=True) if is_target]]
        )
        tokens = torch.ones(1, sum(len(row.ids) for row in rows), dtype=torch.long)
        return {"rows": list(rows), "labels": labels, "shift_labels": labels, "attention_mask": tokens}

    def _forward(self, rows: Sequence[TrainingRow]) -> dict[str, Any]:
        """Run `rows` as one tree, so that a shared prefix is computed once, forward and backward."""
        device, token_count = self.precision.device, sum(len(row.ids) for row in rows)
        cache, sequences = PrefixCache(token_count), [TokenSequence(row.keys) for row in rows]
        plan = BatchPlan(cache)
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            for sequence, row in zip(sequences, rows, strict=True):
                views = [atom for atom in row.atoms if isinstance(atom, View)]
                sequence.encodings = {encoding.key: encoding for encoding in self.encoder.encode_views(views)}
                sequence.pin(cache)  # The cache fits all rows.
                plan.add(sequence, token_count)
            batch = plan.build_batch(device)
        slot_rows = batch.writes.new_empty(token_count + 1)
        slot_rows[batch.writes] = torch.arange(len(batch.ids), device=device)
        paths = [slot_rows[upload(sequence.slots, device)] for sequence in sequences]
        # A token attends to its predecessors in its row, which also precede it in the packed batch.
        mask = torch.eye(len(batch.ids), dtype=torch.bool, device=device)
        for path in paths:
            mask[path] |= torch.zeros_like(mask[0]).index_fill(0, path, True)

        x, deepstack = self._decoder.get_input_embeddings()(batch.ids), {}
        if batch.features is not None:
            first, *deepstack_features = batch.features.to(x.dtype).unbind(1)
            x = x.index_copy(0, batch.visual_rows, first)
            if deepstack_features:
                visual = torch.zeros_like(mask[:1]).index_fill(1, batch.visual_rows, True)
                deepstack = {"visual_pos_masks": visual, "deepstack_visual_embeds": deepstack_features}
        positions = batch.positions.T[:, None] if self._architecture.rope_axes else batch.positions.T[:1]
        states: Tensor = self._decoder(
            inputs_embeds=x[None],
            attention_mask=mask.tril()[None, None],
            position_ids=positions,
            use_cache=False,
            **deepstack,
        ).last_hidden_state
        predicting_rows = [
            p[:-1][torch.tensor(row.loss_mask[1:])] for p, row in zip(paths, rows, strict=True)
        ]
        unused_outputs = dict.fromkeys(("past_key_values", "hidden_states", "attentions"))
        return {"last_hidden_state": states[:, torch.cat(predicting_rows)], **unused_outputs}

    def create_backend(self, cache_bytes: int | None) -> Backend:
        """Load the current weights into the native engine, which shares the feature cache."""
        precision, has_adapter = self.precision, hasattr(self.model, "peft_config")
        if has_adapter and precision.dtype == torch.float32:  # A copy is merged, which loses nothing.
            backend = load_backend(
                (self.model, self.processor), precision.device, precision.name, cache_bytes
            )
        else:
            model = self.model.get_base_model() if has_adapter else self.model
            backend = create_native_backend(
                model, self.processor, type(self._architecture), precision, cache_bytes
            )
        assert isinstance(backend.engine, PrefixEngine)
        backend.engine.runner.encoder = self.encoder
        return backend
