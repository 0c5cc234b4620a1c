"""One training step without TRL, which GPU hosts lack."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.scenes import photo
from vabs_fast.backends.base import Generation, Message, Prompt, View
from vabs_fast.ops.precision import Precision
from vabs_fast.train.student import Student


def compute_loss(student):
    question = Message("user", (View.of(photo(120, 90)), "What?"))
    replies = [Generation(text).to_message() for text in ("A van", "Red")]
    rows = [student.tokenize_row(Prompt([question, reply])) for reply in replies]
    states = student.model.base_model.model.base_model(rows).last_hidden_state[0]
    labels = student.collate_rows(rows)["labels"][0].to(states.device)
    return F.cross_entropy(student.model.get_output_embeddings()(states).float(), labels)


def test_lora_step_lowers_the_loss(checkpoint, device):
    pytest.importorskip("peft")
    reference, student = (
        Student(str(checkpoint("qwen3_vl")), precision, lora_rank=4)
        for precision in (Precision.choose("cpu", "float32"), Precision.choose(device, "bfloat16"))
    )
    optimizer = torch.optim.AdamW(student.model.to(device).parameters(), 1e-3)
    loss = compute_loss(student)
    assert loss.item() == pytest.approx(compute_loss(reference).item(), rel=0.03)
    loss.backward()
    optimizer.step()
    assert compute_loss(student) < loss
