"""Runs the scheduler's steps on the model."""

from itertools import islice

import torch
from torch import Tensor

from vabs_fast.engine.batch import BatchPlan
from vabs_fast.engine.cuda_graph import GraphCache
from vabs_fast.engine.probes import compute_attention_maps
from vabs_fast.engine.sampler import draw_tokens
from vabs_fast.engine.scheduler import EncoderStep, Step, StepOutput
from vabs_fast.engine.sequence import PrefillOutput, TokenSequence
from vabs_fast.engine.vision_encoder import VisionEncoder
from vabs_fast.models.decoder import Decoder
from vabs_fast.utils.profiling import time_stage


class ModelRunner:
    def __init__(self, encoder: VisionEncoder, decoder: Decoder, graphs: GraphCache) -> None:
        self.encoder, self.decoder, self.graphs = encoder, decoder, graphs
        self.device = decoder.device

    def run(self, step: Step) -> StepOutput:
        if isinstance(step, EncoderStep):
            with torch.profiler.record_function("vabs::tower"), time_stage("vision_encoder"):
                return StepOutput(encoded_views=self.encoder.encode(step.tiles))
        is_decoding = all(chunk.sequence.is_decoding for chunk in step.plan.chunks)
        with (
            torch.profiler.record_function("vabs::decoder"),
            time_stage("decode" if is_decoding else "prefill"),
        ):
            try:
                outputs = self._forward(step.plan)
            except Exception:
                step.plan.rollback()
                raise
            prefills = [(sequence, output) for sequence, output in outputs.items() if not sequence.sampler]
            samplers = {sequence: sequence.sampler for sequence in outputs if sequence.sampler}
            if not samplers:
                return StepOutput(prefills=prefills)
            logits = self.decoder.compute_logits(torch.cat([outputs[s].hidden_states for s in samplers]))
            row_samplers = [sampler for s, sampler in samplers.items() for _ in range(s.output_count)]
            row_draws, counts = iter(draw_tokens(row_samplers, logits)), [s.output_count for s in samplers]
            draws = [list(islice(row_draws, count)) for count in counts]
            return StepOutput(
                prefills=prefills, draws=list(zip(samplers, draws, logits.split(counts), strict=True))
            )

    def free_memory(self) -> None:
        self.encoder.clear()
        self.graphs.clear()

    def _forward(self, plan: BatchPlan) -> dict[TokenSequence, PrefillOutput]:
        """Return the output of each sequence whose last token is in `plan`."""
        batch = plan.build_batch(self.device, self.graphs.can_capture(plan.token_count))
        states, *queries = self.graphs(plan.token_count, self.decoder.forward, batch)
        maps: dict[TokenSequence, Tensor] = {}
        if probes := {chunk.sequence: probe for chunk, probe in plan.probes}:
            slots = [sequence.slots for sequence in probes]
            layer_queries = dict(zip(batch.probe_layers, queries, strict=True))
            computed = compute_attention_maps(list(probes.values()), slots, layer_queries, self.decoder.keys)
            maps = dict(zip(probes, computed, strict=True))
        row_counts = [len(chunk.output_rows) for chunk in plan.chunks]
        return {
            chunk.sequence: PrefillOutput(chunk_states, maps.get(chunk.sequence))
            for chunk, chunk_states in zip(
                plan.chunks, states[: sum(row_counts)].split(row_counts), strict=True
            )
            if chunk.is_last
        }
