"""Other servers' generation fields, which would change the plain model's reply and are not implemented."""

from vabs_fast.errors import InputError
from vabs_fast.server.handler import Json

_THINKING_FLAGS = ("enable_thinking", "thinking")

# The values with which each field has no effect, besides null. Clients often send these as defaults.
_EMPTY: tuple[object, ...] = ("", [], {})
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    # vLLM and SGLang
    **dict.fromkeys(("best_of", "length_penalty", "add_generation_prompt", "skip_special_tokens"), (1,)),
    **dict.fromkeys(("min_tokens", "min_new_tokens", "ignore_eos", "use_beam_search", "echo"), (0,)),
    **dict.fromkeys(("include_stop_str_in_output", "no_stop_trim", "continue_final_message"), (0,)),
    **dict.fromkeys(("stop_token_ids", "stop_regex", "bad_words", "allowed_token_ids"), _EMPTY),
    **dict.fromkeys(("guided_choice", "guided_grammar", "guided_json", "guided_regex"), _EMPTY),
    **dict.fromkeys(("structured_outputs", "structural_tag", "regex", "ebnf", "json_schema"), _EMPTY),
    **dict.fromkeys(("logits_processors", "custom_logit_processor", "repetition_detection"), _EMPTY),
    **dict.fromkeys(("chat_template", "mm_processor_kwargs", "sampling_params"), _EMPTY),
    **dict.fromkeys(("truncate_prompt_tokens", "thinking_token_budget"), ()),
    # llama.cpp and OpenRouter
    **dict.fromkeys(("repeat_penalty", "typical_p", "typ_p", "tfs_z", "tfs"), (1,)),
    **dict.fromkeys(("mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability"), (0,)),
    **dict.fromkeys(("dynatemp_range", "smoothing_factor", "top_a"), (0,)),
    **dict.fromkeys(("top_n_sigma", "n_predict"), (-1, 0)),
    "grammar": _EMPTY,
    # transformers
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("no_repeat_ngram_size", "penalty_alpha", "epsilon_cutoff", "eta_cutoff"), (0,)),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "sequence_bias", "generation_config"), _EMPTY),
    "max_new_tokens": (),
}


def reject_unsupported_fields(extra_fields: Json, template_arguments: Json) -> None:
    """`template_arguments` is `chat_template_kwargs`, which may only switch thinking on or off."""
    names = [
        name
        for name, neutral_values in _NEUTRAL_VALUES.items()
        if extra_fields.get(name) not in (None, *neutral_values)
    ]
    names += [
        f"chat_template_kwargs.{name}"
        for name, value in template_arguments.items()
        if name not in _THINKING_FLAGS or not isinstance(value, bool)
    ]
    if names:
        raise InputError(f"{', '.join(names):.200}: not supported by the plain model; omit it")
