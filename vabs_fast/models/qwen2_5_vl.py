"""Qwen2.5-VL: window attention, with full attention in a few layers."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vabs_fast.models.base import Size
from vabs_fast.models.layers import build_gated_mlp, build_mlp
from vabs_fast.models.qwen import QwenArchitecture
from vabs_fast.models.weights import Weights
from vabs_fast.ops.attention import Segments
from vabs_fast.ops.layers import gate


class Qwen25VL(QwenArchitecture):
    @classmethod
    def supports_config(cls, config: Any) -> bool:
        return config.vision_config.hidden_act == "silu"

    def __init__(self, model: Any, processor: Any, weights: Weights) -> None:
        super().__init__(model, processor, weights)
        vision_model = model.model.visual
        self.rope_axes = [axis for axis, count in enumerate(self.sections) for _ in range(count)]
        self._window = vision_model.config.window_size // self.patch // self.merge  # in tokens
        self._full_layers = set(vision_model.config.fullatt_block_indexes)
        # The last MLP's outputs overflow float16. Only a scale-invariant RMSNorm reads them, so in
        # float16 they are scaled down.
        self._last_scale = 2**-6 if self.precision.dtype == torch.float16 else 1
        *layers, last = vision_model.blocks
        self._blocks = [
            self.build_block(layer, weights, build_gated_mlp(weights, layer.mlp)) for layer in layers
        ]
        self._blocks.append(
            self.build_block(last, weights, _build_scaled_mlp(weights, last.mlp, self._last_scale))
        )
        norm = weights.build_norm(vision_model.merger.ln_q)
        self._norm = norm._replace(eps=norm.eps * self._last_scale**2)
        first, activation, second = vision_model.merger.mlp
        self._merger = build_mlp(weights.select_model_precision(), first, activation, second)

    def _partition_windows(
        self, size: Size, view_count: int, device: torch.device
    ) -> tuple[Tensor, Segments]:
        """Return the permutation that groups tokens by window, and the windows as segments of patches."""
        side = self._window
        rows, columns = (pixels // self.patch // self.merge for pixels in size)
        row, column = (torch.arange(count, device=device) // side for count in (rows, columns))
        order = (row[:, None] * columns + column).flatten().argsort(stable=True)
        heights, widths = (torch.arange(n, 0, -side, device=device).clamp(max=side) for n in (rows, columns))
        lengths = torch.outer(heights, widths).flatten().repeat(view_count) * self.merge**2
        starts = F.pad(lengths.cumsum(0), (1, 0)).int()
        max_length = (side * self.merge) ** 2
        return order, Segments(starts, starts, max_length)

    def encode_image(self, tiles: Tensor, size: Size) -> Tensor:
        view_count, length, _ = tiles.shape
        order, windows = self._partition_windows(size, view_count, tiles.device)
        x, residual = self.embed(tiles.unflatten(1, (len(order), -1))[:, order].flatten(0, 2)), None
        rope = self.compute_rope(self.compute_angles(size)[order], view_count)
        full_segments = Segments.equal(view_count, length, tiles.device)
        for index, block in enumerate(self._blocks):
            x, residual = block(
                x,
                residual,
                self.build_attention(full_segments if index in self._full_layers else windows),
                rope,
            )
        assert residual is not None
        merged = self._merger(self._norm(x, residual * self._last_scale).view(view_count * len(order), -1))
        return merged.unflatten(0, (view_count, -1))[:, order.argsort()].flatten(0, 1)[:, None]


def _build_scaled_mlp(weights: Weights, module: Any, scale: float) -> Callable[[Tensor], Tensor]:
    """Return the gated MLP multiplied by `scale`, which is applied before the down projection."""
    if scale == 1:
        return build_gated_mlp(weights, module)
    excess_bias = weights.convert_tensor(module.down_proj.bias) * (1 - scale)
    gate_and_up, down = (
        weights.build_fused_linears(module.gate_proj, module.up_proj),
        weights.build_linear(module.down_proj),
    )

    def run_mlp(x: Tensor) -> Tensor:
        gates, values = gate_and_up(x)
        return down(gate(gates, values * scale)) - excess_bias

    return run_mlp
