"""Plain V-ABS on stock transformers, Pillow and Python floats. It shares no code with the package."""

import copy
import inspect
import math

import torch
import transformers

CORNERS = {"top-left": (0, 0), "top-right": (1, 0), "bottom-left": (0, 1), "bottom-right": (1, 1)}


class Stock:
    """One processor call and one forward for each score. `prepare` resizes a crop as a view."""

    def __init__(self, model, processor, prepare=lambda image: image, **image_settings):
        self.model, self.processor, self.prepare, self.settings = model, processor, prepare, image_settings
        self.yes, self.no = self.ids("Yes", "True", "Correct"), self.ids("No", "False", "Incorrect")

    def ids(self, *words):
        cases = {case for word in words for case in (word, word.lower(), word.upper())}
        encode = self.processor.tokenizer.encode
        tokens = [encode(space + case, add_special_tokens=False) for case in cases for space in ("", " ")]
        return sorted({ids[0] for ids in tokens if len(ids) == 1})

    def inputs(self, *parts, reply=""):
        content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts]
        text = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        images = [self.prepare(part) for part in parts if not isinstance(part, str)]
        inputs = self.processor(
            text=[text + reply], images=[images] if images else None, return_tensors="pt", **self.settings
        )
        return inputs.to(self.model.device, self.model.dtype)

    @torch.inference_mode()
    def logits(self, *parts, reply=""):
        return self.model(**self.inputs(*parts, reply=reply), use_cache=False, logits_to_keep=1).logits[0, -1]

    def evidence(self, logits, rule="log_odds"):
        logs = logits.double().log_softmax(0)
        if rule == "sum_logs":
            return logs[self.yes].sum().item()
        return (
            logs[self.yes].logsumexp(0) - (logs[self.no].logsumexp(0) if rule == "log_odds" else 0)
        ).item()

    def score(self, *parts):
        return self.evidence(self.logits(*parts))

    def ask_crop(self, image, box, text):
        return self.logits(image.crop(box), text)

    @torch.inference_mode()
    def generate(self, *parts, tokens):
        inputs = self.inputs(*parts)
        output = self.model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
        return self.processor.decode(
            output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True
        ).strip()


class CacheReusing(Stock):
    """Still one call a score, but a crop is processed, encoded and prefilled only by its first. One image."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.prefixes = {}
        has_cache_argument = "cache" in inspect.signature(self.model.forward).parameters
        self.cache_argument = "cache" if has_cache_argument else "past_key_values"

    def forward(self, inputs, cache):
        return self.model(**inputs, **{self.cache_argument: cache}, use_cache=True, logits_to_keep=1)

    @torch.inference_mode()
    def ask_crop(self, image, box, text):
        content = [{"type": "image"}, {"type": "text", "text": text}]
        chat = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        tail = self.processor.tokenizer.encode(chat[chat.index(text) :], add_special_tokens=False)
        if box not in self.prefixes:
            cache = transformers.DynamicCache()
            output = self.forward(self.inputs(image.crop(box), text), cache)
            cache.crop(-len(tail))
            self.prefixes[box] = cache, copy.copy(getattr(self.model.model, "rope_deltas", None))
            return output.logits[0, -1]
        cache, self.model.model.rope_deltas = self.prefixes[box]
        ids = torch.tensor([tail], device=self.model.device)
        output = self.forward({"input_ids": ids}, cache)
        cache.crop(-len(tail))
        return output.logits[0, -1]


def softmax(values, temperature=1.0):
    weights = [math.exp((value - max(values)) / temperature) for value in values]
    return [weight / sum(weights) for weight in weights]


def corner(box, name, percent=70):
    x0, y0, x1, y1 = box
    width, height = math.floor((x1 - x0) * percent / 100 + 0.5), math.floor((y1 - y0) * percent / 100 + 0.5)
    right, bottom = CORNERS[name]
    x, y = x1 - width if right else x0, y1 - height if bottom else y0
    return x, y, x + width, y + height


def search(
    stock,
    image,
    target,
    *,
    beam_width,
    depth,
    evidence="log_odds",
    observer_softmax="level",
    temperature=0.5,
    beta=2.0,
    mu=0.5,
    delta=0.0,
    prior_weight=None,
    heuristic=False,
):
    """Return the best box, and every candidate in creation order."""

    def ask(box, text):
        return stock.evidence(stock.ask_crop(image, box, text + " Answer Yes or No."), evidence)

    beam, all_nodes = [(0, 0, *image.size)], []
    for level in range(1, depth + 1):
        sibling_groups = []
        for parent in beam:
            thinker_scores = [
                ask(parent, f"Is the {target} in the {name} part of this image?") for name in CORNERS
            ]
            priors = softmax(thinker_scores, temperature)
            entropy = -sum(p * math.log2(p) for p in priors if p)
            weight = 1 / (1 + math.exp(beta * (entropy - mu))) if prior_weight is None else prior_weight
            siblings = []
            for name, thought, prior in zip(CORNERS, thinker_scores, priors, strict=True):
                box = corner(parent, name)
                seen = None if entropy < delta else ask(box, f"Is there a {target} in this image?")
                share = prior / len(beam) if observer_softmax == "level" else prior
                node = {"box": box, "thought": thought, "seen": seen, "prior": share, "observation": 0.0}
                siblings.append({**node, "weight": 1.0 if seen is None else weight})
            sibling_groups.append(siblings)
        nodes = [node for siblings in sibling_groups for node in siblings]
        for group in [nodes] if observer_softmax == "level" else sibling_groups:
            observed = [node for node in group if node["seen"] is not None]
            for node, value in zip(observed, softmax([node["seen"] for node in observed]), strict=True):
                node["observation"] = value
        for node in nodes:
            node["score"] = node["weight"] * node["prior"] + (1 - node["weight"]) * node["observation"]
            if heuristic:
                x0, y0, x1, y1 = node["box"]
                node["score"] += 0.7 / (1 + 0.1 * level) + 0.3 * (x1 - x0) * (y1 - y0) / math.prod(image.size)
        all_nodes += nodes
        beam = [node["box"] for node in sorted(nodes, key=lambda node: -node["score"])[:beam_width]]
    return beam[0], all_nodes


def dense_attention(q, k, v, segments):
    """One masked softmax over everything. No value is read on the host, as in a GPU kernel."""
    if segments.key_rows is not None:
        k, v = k[segments.key_rows], v[segments.key_rows]
    query_ends, key_ends = segments.query_starts[1:].long(), segments.key_starts[1:].long()
    query, key = torch.arange(len(q), device=q.device), torch.arange(len(k), device=q.device)
    query_segments, key_segments = (
        torch.bucketize(query, query_ends, right=True),
        torch.bucketize(key, key_ends, right=True),
    )
    allowed = query_segments[:, None] == key_segments
    if segments.causal:
        allowed &= key <= (key_ends[query_segments] - query_ends[query_segments] + query)[:, None]
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    v = torch.where((key_segments < len(key_ends))[:, None, None], v, 0)  # padding may hold anything
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) / math.sqrt(q.shape[2])
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~allowed, -math.inf).softmax(2), v).to(q.dtype)
