"""Random-weight models of each architecture and their processors, built without any download."""

import string

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from vabs_fast.parsing import targets

NATIVE_ARCHITECTURES = ("smolvlm", "qwen3_vl", "qwen2_5_vl", "internvl")
GENERIC = ("qwen3_5", "qwen3_vl_moe", "gemma3", "gemma4", "llava")  # These use the Transformers engine.

# Trained on our own prompts, so that they take about as many tokens as under a real vocabulary.
_WORDS = (
    "Yes yes YES No no NO True true False false Correct correct Incorrect incorrect user assistant Answer "
    "Is there a in this image the top bottom left right part of or Question Choices with letter close up "
    "from that centre What colour is van red white green blue dog sign " + " ".join(string.ascii_uppercase)
)
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' }}{% for c in m.content %}"
    "{% if c.type == 'image' %}{{ 'IMAGE' }}{% else %}{{ c.text }}{% endif %}{% endfor %}"
    "<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


def build_tokenizer(controls, **named):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    core.train_from_iterator([_WORDS, *_WORDS.split(), targets._INSTRUCTION], trainer)
    core.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|endoftext|>", *controls, *named.values()])
    core.add_tokens(["<think>", "</think>"])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|endoftext|>", extra_special_tokens=named
    )


def _build_text_config(text_tokenizer, **changes):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 32768}
    ends = {
        "bos_token_id": None,
        "eos_token_id": text_tokenizer.eos_token_id,
        "pad_token_id": text_tokenizer.pad_token_id,
    }
    return {"vocab_size": len(text_tokenizer), **sizes, **heads, **ends, **changes}


def _build_smolvlm():
    tile_tokens = [f"<row_{r}_col_{c}>" for r in range(1, 7) for c in range(1, 7)]
    text_tokenizer = build_tokenizer(
        ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tile_tokens]
    )
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 192}, max_image_size={"longest_edge": 64})
    processor = hf.Idefics3Processor(
        images, text_tokenizer, 4, chat_template=_CHATML.replace("IMAGE", "<image>")
    )
    vision_sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    config = hf.Idefics3Config(
        vision_config={**vision_sizes, "image_size": 64, "patch_size": 8},
        text_config=_build_text_config(text_tokenizer, model_type="llama"),
        scale_factor=4,
        image_token_id=text_tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=text_tokenizer.pad_token_id,
    )
    return config, processor


def _build_qwen(base_class, video, images):
    names = {
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
    }
    text_tokenizer = build_tokenizer(names.values())
    template = _CHATML.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    processor = base_class(
        hf.Qwen2VLImageProcessor(**images), text_tokenizer, video(), chat_template=template
    )
    return (
        processor,
        text_tokenizer,
        {name: text_tokenizer.convert_tokens_to_ids(token) for name, token in names.items()},
    )


# Decoder: layers, width, MLP, heads, KV heads. Vision encoder: layers, width, MLP, heads, deepstack layers.
_QWEN3_SIZES = {
    "tiny": ((4, 64, 96, 4, 2), (3, 48, 64, 2, [0, 1])),
    "2B": ((28, 2048, 6144, 16, 8), (24, 1024, 4096, 16, [5, 11, 17])),
    "8B": ((36, 4096, 12288, 32, 8), (27, 1152, 4304, 16, [8, 16, 24])),
}


def _build_qwen3_vl(size="tiny"):
    tiny = size == "tiny"
    limits = (
        {"shortest_edge": 64**2, "longest_edge": 512**2}
        if tiny
        else {"shortest_edge": 256**2, "longest_edge": 4096**2}
    )
    images = {"patch_size": 16, "size": limits, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    processor, text_tokenizer, ids = _build_qwen(hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor, images)
    (layers, width, mlp, heads, kv_heads), vision_sizes = _QWEN3_SIZES[size]
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [6, 5, 5] if tiny else [24, 20, 20]}
    text = _build_text_config(
        text_tokenizer,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=mlp,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=32 if tiny else 128,
        rope_parameters=rope,
        vocab_size=len(text_tokenizer) if tiny else 151936,
    )
    names = "depth", "hidden_size", "intermediate_size", "num_heads", "deepstack_visual_indexes"
    vision = dict(
        zip(names, vision_sizes, strict=True),
        out_hidden_size=width,
        num_position_embeddings=49 if tiny else 2304,
    )
    config = hf.Qwen3VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=size != "8B", **ids)
    return config, processor


def _build_qwen2_5_vl():
    images = {"size": {"shortest_edge": 56**2, "longest_edge": 448**2}}
    processor, text_tokenizer, ids = _build_qwen(hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor, images)
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]}
    vision_sizes = {
        "depth": 3,
        "hidden_size": 48,
        "intermediate_size": 60,
        "num_heads": 2,
        "out_hidden_size": 64,
    }
    vision = {**vision_sizes, "fullatt_block_indexes": [1]}
    return hf.Qwen2_5_VLConfig(
        text_config=_build_text_config(text_tokenizer, rope_parameters=rope), vision_config=vision, **ids
    ), processor


def _build_internvl(**vision_sizes):
    named = {
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "context_image_token": "<IMG_CONTEXT>",
    }
    text_tokenizer = build_tokenizer([], video_token="<video>", **named)
    processor = hf.InternVLProcessor(
        hf.GotOcr2ImageProcessor(size={"height": 56, "width": 56}),
        text_tokenizer,
        hf.InternVLVideoProcessor(),
        image_seq_length=4,
        chat_template=_CHATML.replace("IMAGE", "<IMG_CONTEXT>\\n"),
    )
    vision_sizes |= {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e6}
    config = hf.InternVLConfig(
        vision_config={**vision_sizes, "image_size": 56, "patch_size": 14, "attention_bias": True},
        text_config=_build_text_config(text_tokenizer, model_type="qwen2", rope_parameters=rope),
        image_token_id=text_tokenizer.context_image_token_id,
        image_seq_length=4,
        tie_word_embeddings=False,
    )
    return config, processor


def _build_qwen3_relative(base_class, deepstack, **text):
    """Return Qwen3-VL's processor and vision encoder, with another language model."""
    config, processor = _build_qwen3_vl()
    ids = {name: value for name, value in config.to_dict().items() if name.endswith("_token_id")}
    vision_sizes = {
        "depth": 3,
        "hidden_size": 48,
        "intermediate_size": 64,
        "num_heads": 2,
        "out_hidden_size": 64,
    }
    vision = {**vision_sizes, "num_position_embeddings": 49, **deepstack}
    return base_class(
        text_config=_build_text_config(processor.tokenizer, **text), vision_config=vision, **ids
    ), processor


def _build_qwen3_5():
    """Recurrent layers alternate with attention."""
    rope = {"rope_theta": 1e7, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
    return _build_qwen3_relative(
        hf.Qwen3_5Config,
        {},
        num_hidden_layers=4,
        layer_types=["linear_attention", "full_attention"] * 2,
        head_dim=32,
        rope_parameters={"rope_type": "default", **rope},
        linear_key_head_dim=16,
        linear_value_head_dim=16,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
    )


def _build_qwen3_vl_moe():
    return _build_qwen3_relative(
        hf.Qwen3VLMoeConfig,
        {"deepstack_visual_indexes": [0, 1]},
        head_dim=32,
        rope_parameters={"rope_type": "default", "rope_theta": 5e6, "mrope_section": [6, 5, 5]},
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
    )


def _build_gemma3():
    """The sliding window is shorter than a prompt, and an image's tokens all see each other."""
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft>"}
    text_tokenizer = build_tokenizer([], **named)
    images = hf.Gemma3ImageProcessor(size={"height": 256, "width": 256})
    processor = hf.Gemma3Processor(images, text_tokenizer, _CHATML.replace("IMAGE", "<start_of_image>"), 64)
    vision_sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    layers = ["sliding_attention", "full_attention", "sliding_attention"]
    config = hf.Gemma3Config(
        vision_config={**vision_sizes, "image_size": 256, "patch_size": 8, "vision_use_head": False},
        text_config=_build_text_config(
            text_tokenizer, head_dim=16, query_pre_attn_scalar=256, sliding_window=48, layer_types=layers
        ),
        mm_tokens_per_image=64,
        boi_token_index=text_tokenizer.boi_token_id,
        eoi_token_index=text_tokenizer.eoi_token_id,
        image_token_index=text_tokenizer.image_token_id,
        tie_word_embeddings=False,  # With tied random weights, a reply would repeat one token.
    )
    return config, processor


def _build_gemma4():
    """The last layers reuse the keys of earlier ones, and an image keeps its shape."""
    named = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    audio = {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    text_tokenizer = build_tokenizer(["<|video|>"], **named, **audio)
    processor = hf.Gemma4Processor(
        hf.Gemma4AudioFeatureExtractor(),
        hf.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70),
        text_tokenizer,
        hf.Gemma4VideoProcessor(),
        _CHATML.replace("IMAGE", "<|image|>"),
    )
    vision_sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "patch_size": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    text = _build_text_config(
        text_tokenizer,
        num_hidden_layers=4,
        layer_types=["sliding_attention", "full_attention"] * 2,
        num_kv_shared_layers=2,
        sliding_window=48,
        head_dim=16,
        global_head_dim=32,
        vocab_size_per_layer_input=len(text_tokenizer),
        hidden_size_per_layer_input=8,
        use_bidirectional_attention="vision",
        final_logit_softcapping=30.0,
    )
    config = hf.Gemma4Config(
        vision_config={**vision_sizes, **heads, "position_embedding_size": 640},
        text_config=text,
        image_token_id=text_tokenizer.image_token_id,
        tie_word_embeddings=False,
    )
    return config, processor


def _build_llava_onevision():
    """An image is split into tiles only when it is alone in its prompt."""
    text_tokenizer, grids = build_tokenizer(["<image>", "<video>"]), [[32, 64], [64, 32], [64, 64]]
    processor = hf.LlavaOnevisionProcessor(
        hf.LlavaOnevisionImageProcessor(size={"height": 32, "width": 32}, image_grid_pinpoints=grids),
        text_tokenizer,
        hf.LlavaOnevisionVideoProcessor(),
        16,
        "full",
        _CHATML.replace("IMAGE", "<image>"),
    )
    vision_sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    config = hf.LlavaOnevisionConfig(
        vision_config={**vision_sizes, "image_size": 32, "patch_size": 8, "vision_use_head": False},
        text_config=_build_text_config(text_tokenizer, model_type="qwen2"),
        image_token_index=text_tokenizer.convert_tokens_to_ids("<image>"),
        image_grid_pinpoints=grids,
    )
    return config, processor


def _build_mllama():
    """The text reads the image by cross-attention, so its state cannot be branched."""
    text_tokenizer = build_tokenizer(["<|image|>", "<|python_tag|>"], bos_token="<|begin_of_text|>")
    images = hf.MllamaImageProcessor(size={"height": 32, "width": 32})
    processor = hf.MllamaProcessor(images, text_tokenizer, _CHATML.replace("IMAGE", "<|image|>"))
    vision_sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "attention_heads": 2}
    outputs = {"num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 64}
    config = hf.MllamaConfig(
        vision_config={**vision_sizes, **outputs, "image_size": 32, "patch_size": 8},
        text_config=_build_text_config(
            text_tokenizer, cross_attention_layers=[1], bos_token_id=text_tokenizer.bos_token_id
        ),
        image_token_index=text_tokenizer.convert_tokens_to_ids("<|image|>"),
    )
    return config, processor


def _build_llava():
    text_tokenizer = build_tokenizer(["<image>"])
    images = hf.CLIPImageProcessor(size={"height": 32, "width": 32}, do_center_crop=False)
    template = _CHATML.replace("IMAGE", "<image>")
    processor = hf.LlavaProcessor(
        images, text_tokenizer, 8, "default", template, num_additional_image_tokens=1
    )
    vision_sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    config = hf.LlavaConfig(
        vision_config={**vision_sizes, "model_type": "clip_vision_model", "image_size": 32, "patch_size": 8},
        text_config=_build_text_config(text_tokenizer, model_type="llama"),
        image_token_index=text_tokenizer.convert_tokens_to_ids("<image>"),
    )
    return config, processor


_BUILDERS = {
    "smolvlm": _build_smolvlm,
    "qwen3_vl": _build_qwen3_vl,
    "qwen2_5_vl": _build_qwen2_5_vl,
    "internvl": _build_internvl,
    "internvl_large": lambda: _build_internvl(use_qk_norm=True, norm_type="rms_norm", use_mean_pooling=False),
    "qwen3_5": _build_qwen3_5,
    "qwen3_vl_moe": _build_qwen3_vl_moe,
    "gemma3": _build_gemma3,
    "gemma4": _build_gemma4,
    "llava": _build_llava,
    "llava_onevision": _build_llava_onevision,
    "mllama": _build_mllama,
}


def tiny(architecture):
    """Every parameter is random and matters: the stock initialisation leaves norms at 1 and biases at 0."""
    config, processor = _BUILDERS[architecture]()
    model = hf.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim == 1:
            parameter.copy_(0.2 * noise + (not name.endswith("bias")))
        else:
            parameter.copy_(noise / parameter[0].numel() ** 0.5)
    return model, processor


def qwen3_vl(size, device, dtype):
    """At the real "2B" or "8B" size, or "tiny". A fixed search takes as long on any weights."""
    config, processor = _build_qwen3_vl(size)
    torch.manual_seed(0)
    with torch.device(device):
        model = hf.AutoModelForImageTextToText.from_config(config, dtype=dtype)
    return model.eval().requires_grad_(False), processor
