"""An agent's conversations on stock transformers, where each turn starts again from the first token."""

import torch

from vabs_fast.backends.base import View


def stock_inputs(stock, prompts, turn):
    """Tokenises what precedes that turn of each prompt, with the processor's own template and tokenizer."""
    texts, images = [], []
    for prompt in prompts:
        chat = [(message.role, message.parts) for message in prompt.messages[: 2 + 2 * turn]]
        messages = [{"role": role, "content": list(map(_content, parts))} for role, parts in chat]
        texts.append(stock.processor.apply_chat_template(messages, add_generation_prompt=True))
        images.append([stock.prepare(p.to_pil()) for _, parts in chat for p in parts if isinstance(p, View)])
    padding = {"padding": True, "padding_side": "left"}
    inputs = stock.processor(text=texts, images=images, return_tensors="pt", **padding, **stock.settings)
    return inputs.to(stock.model.device, stock.model.dtype)


def _content(part):
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}


@torch.inference_mode()
def stock_turn(stock, prompts, turn, tokens, **options):
    """Returns the tokens that stock `generate` writes greedily for each prompt."""
    inputs = stock_inputs(stock, prompts, turn)
    output = stock.model.generate(**inputs, max_new_tokens=tokens, do_sample=False, **options)
    return output[:, inputs["input_ids"].shape[1] :].tolist()
