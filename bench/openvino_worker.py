"""Answers with OpenVINO. It runs in OpenVINO's own environment, and imports nothing of ours.

Its argument is the exported model's directory. Each input line is JSON: an image's path, a question and
`max_new_tokens`. Each output line is JSON: the answer and its token count.
"""

import json
import sys

from optimum.intel import OVModelForVisualCausalLM
from PIL import Image
from transformers import AutoProcessor


def main(directory):
    Image.MAX_IMAGE_PIXELS = None
    model, processor = (
        OVModelForVisualCausalLM.from_pretrained(directory),
        AutoProcessor.from_pretrained(directory),
    )
    for path, question, max_tokens in map(json.loads, sys.stdin):
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=[text], images=[[Image.open(path)]], return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
        token_ids = output[0, inputs["input_ids"].shape[1] :]
        print(json.dumps([processor.decode(token_ids, skip_special_tokens=True), len(token_ids)]), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
