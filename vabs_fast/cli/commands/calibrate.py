"""`vabs calibrate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from vabs_fast.cli.options import ModelOptions
from vabs_fast.utils.filesystem import check_writable, translate_write_errors


def calibrate(
    *,
    questions: Annotated[
        Path | None, Argument(help="Your own questions to calibrate on too, as for `vabs eval custom`.")
    ] = None,
    model: ModelOptions,
) -> None:
    """Fit a model's attention heads and score scales, and with questions, when the default mode stops."""
    from vabs_fast.cli import terminal
    from vabs_fast.evaluate.calibrating import (
        MIN_POLICY_QUESTION_COUNT,
        calibrate_profile,
        fit_user_policy,
        read_questions,
    )
    from vabs_fast.scoring.calibration.profile import get_profile_directory

    items = read_questions(questions) if questions else []
    with translate_write_errors(profile_directory := get_profile_directory(is_persistent=True)):
        profile_directory.mkdir(parents=True, exist_ok=True)
    check_writable(profile_directory / "profile.json")

    with terminal.show_progress() as progress:
        reasoner = model.load()
        calibration, used_count = calibrate_profile(reasoner, items, progress)
    print(terminal.format_calibration(calibration))
    if items:
        print(f"{used_count} of your {len(items)} questions were used for those.")
    print(f"Saved as {calibration.save(reasoner.backend, is_persistent=True)}")
    if not items:
        return
    with terminal.show_progress() as progress:
        policy_path, recorded_count = fit_user_policy(reasoner.backend, items, progress)
    if policy_path:
        print(f"The stopping rule and the confidence were fitted to {recorded_count} questions.")
        print(f"Saved as {policy_path}")
    else:
        print(f"The stopping rule needs {MIN_POLICY_QUESTION_COUNT} questions, not {recorded_count}.")
