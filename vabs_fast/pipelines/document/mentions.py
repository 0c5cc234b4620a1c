"""Answers "Is there a ...?" about a document that prints those words."""

from collections.abc import Sequence

from vabs_fast.pipelines.answer import generate_debiased_answer
from vabs_fast.pipelines.document.sections import find_passage, read_best_sections
from vabs_fast.request import RequestContext
from vabs_fast.result import PipelineOutput
from vabs_fast.scoring.views import LocatedImage


def find_mention(
    request: RequestContext, images: Sequence[LocatedImage], target: str
) -> PipelineOutput | None:
    """Return None if no passage has the words of `target`, which may still be in a picture."""
    for section in read_best_sections(request, images, target, target):
        if not (lines := find_passage(section.text, target)):
            continue
        quotation = " ".join(line.text for line in lines)
        # The passage may deny the target, as in "There is no alarm code", so the model reads it.
        note = f"The document says: {quotation}"
        answer = generate_debiased_answer(request, (section.image.view,), note)
        box = section.enclose_rows(lines)
        located = [
            each._replace(boxes={target: box}) for each in images if each.position == section.image.position
        ]
        return PipelineOutput(answer, answer.probability, located)
    return None
