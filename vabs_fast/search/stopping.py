"""The early stopping rule of the beam search, under `Config.settled`."""

from vabs_fast.backends.base import Backend, Prompt, View
from vabs_fast.config import Config
from vabs_fast.media import Box
from vabs_fast.parsing.question import Question
from vabs_fast.scoring.answer import generate_answer
from vabs_fast.scoring.prompts import get_scoring_rule


class AnswerGate:
    """Ends a beam search once a further zoom is unlikely to change the chosen option.

    A model can be confident about a wrong crop, so the observer must detect the target in it, and the
    previous crop that showed the target must have given the same option.
    """

    def __init__(
        self, question: Question, view: View, presence_question: str, backend: Backend, config: Config
    ) -> None:
        # The options are sorted so that the crops do not depend on the correct option's index.
        self._question = question._replace(options=tuple(sorted(question.options)))
        self._view, self._presence_question = view, presence_question
        self._backend, self._config = backend, config
        self._previous_choice: int | None = None
        self.should_stop(view.box)

    def should_stop(self, box: Box) -> bool:
        view, config = self._view._replace(box=box), self._config
        assert config.sure is not None
        assert config.settled is not None
        if (
            self._backend.score([Prompt((view, self._presence_question))], get_scoring_rule(config))
            < config.sure
        ):
            return False
        answer = generate_answer(self._question, (view,), self._backend, 0)
        is_unchanged, self._previous_choice = answer.choice == self._previous_choice, answer.choice
        return is_unchanged and max(answer.probabilities or [0]) >= config.settled
