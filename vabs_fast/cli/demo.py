"""Asks about a small detail of a large synthetic scene, with and without the search."""

from pathlib import Path

from vabs_fast.cli import terminal
from vabs_fast.cli.output_files import save_image
from vabs_fast.cli.process import run_and_exit
from vabs_fast.media.drawing import draw_boxes
from vabs_fast.reasoner import load
from vabs_fast.web.demo_scene import QUESTION, draw_scene


def main(output_directory: Path = Path("demo")) -> int:
    output_directory.mkdir(exist_ok=True)
    scene_path, marked_path = output_directory / "scene.png", output_directory / "marked.png"
    scene, expected_answer = draw_scene()
    scene.save(scene_path, compress_level=1)
    with terminal.show_progress() as progress:
        reasoner = load()
        results = [
            reasoner.ask(scene_path, QUESTION, mode=mode, progress=progress) for mode in ("direct", "auto")
        ]
    save_image(draw_boxes(scene, results[-1].boxes, scene.size), marked_path)
    print(f"\n{scene_path}, {scene.width}x{scene.height}: {QUESTION} (It is {expected_answer}.)\n")
    for result in results:
        print(f"  {result.mode:6}  {result.stats.seconds:5.1f} s  {terminal.format_answer(result)}")
    print(f"\n{reasoner.backend.describe()}\nThe crop that the search chose: {marked_path}")
    return 0


if __name__ == "__main__":
    run_and_exit(main)
