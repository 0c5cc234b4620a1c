"""Random-weight detectors with their processors, and a fake one that detects red pixels."""

import numpy as np
import torch
import transformers as hf
from scipy import ndimage
from tokenizers import pre_tokenizers

from tests.support.red_discs import compute_red_mask
from vabs_fast.backends.base import View
from vabs_fast.detectors.base import ScoredBoxes
from vabs_fast.pipelines.detection.match_model import load_match_model

_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}


def build_owl(prefix):
    """`prefix` is that of transformers' classes. Apart from the prompt's words, a letter is one token."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [("p", "h"), ("ph", "o"), ("pho", "t"), ("phot", "o</w>"), ("o", "f</w>")]
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), *map("".join, merges)]
    vocabulary = {token: index for index, token in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}
    tokenizer = hf.CLIPTokenizer(vocab=vocabulary, merges=merges, pad_token="!", model_max_length=16)
    config = getattr(hf, f"{prefix}Config")(
        text_config={**_SIZES, "vocab_size": len(vocabulary), "bos_token_id": None, "eos_token_id": None},
        vision_config={**_SIZES, "image_size": 64, "patch_size": 8},
        projection_dim=64,
    )
    model = getattr(hf, f"{prefix}ForObjectDetection")(config)
    for head in (model.box_head, model.class_head):  # The default initialization saturates their outputs.
        for parameter in head.parameters():
            torch.nn.init.normal_(parameter, std=0.1)
    images = getattr(hf, f"{prefix}ImageProcessor")(size={"height": 64, "width": 64})
    return model, getattr(hf, f"{prefix}Processor")(images, tokenizer)


def build_grounding_dino():
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "red", "disc"]
    tokenizer = hf.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})
    backbone = hf.SwinConfig(embed_dim=8, depths=[1, 1, 1], num_heads=[1, 1, 1], out_indices=[2, 3])
    config = hf.GroundingDinoConfig(
        backbone_config=backbone,
        text_config={**_SIZES, "model_type": "bert", "vocab_size": len(tokens)},
        **dict.fromkeys(["d_model", "encoder_ffn_dim", "decoder_ffn_dim"], 32),
        **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads", "num_feature_levels"], 2),
        encoder_layers=1,
        decoder_layers=2,
        num_queries=8,
    )
    images = hf.GroundingDinoImageProcessor(size={"shortest_edge": 64, "longest_edge": 128})
    return hf.GroundingDinoForObjectDetection(config), hf.GroundingDinoProcessor(images, tokenizer)


def save_detector(family, directory):
    torch.manual_seed(0)
    for part in build_grounding_dino() if family == "GroundingDino" else build_owl(family):
        part.save_pretrained(directory)
    return str(directory)


class RedDetector:
    """Detects the red objects that are large enough in a region, and also any of `false_boxes` in it."""

    def __init__(self, false_boxes=(), logit=-1.5):
        self.fingerprint = load_match_model().detector_fingerprint
        self.false_boxes, self.logit, self.regions = false_boxes, logit, []

    def accepts_phrase(self, phrase):
        return len(phrase) < 40

    def detect_objects(self, picture, region, phrase):
        self.regions.append(region)
        view = View(picture, region)
        slices = ndimage.find_objects(ndimage.label(compute_red_mask(view, phrase))[0])
        boxes = np.array([[x.start, y.start, x.stop, y.stop] for y, x in slices]).reshape(-1, 4) / 128
        boxes = boxes[(boxes[:, 2:] - boxes[:, :2]).min(1) > 1 / 24]
        false_boxes = (np.reshape(self.false_boxes, (-1, 4)) - region[:2] * 2) / (view.size * 2)
        boxes = np.concatenate([boxes, false_boxes])
        return ScoredBoxes(boxes, np.full(len(boxes), self.logit), np.ones((len(boxes), 1)))

    def clear_cache(self): ...
