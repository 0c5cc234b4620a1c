"""Copies the questions and their photos, for `vabs eval custom OUT_DIRECTORY/details.jsonl`."""

import argparse
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

QUESTIONS = Path(__file__).with_name("details.jsonl")


def unpack(package: str, directory: Path) -> None:
    directory.mkdir()
    subprocess.run(["apt-get", "download", package], cwd=directory, check=True)
    (archive,) = directory.glob("*.deb")
    subprocess.run(["dpkg", "-x", archive, directory], check=True)


def gather(streets: Path, out: Path) -> None:
    questions = [json.loads(line) for line in QUESTIONS.read_text(encoding="utf-8").splitlines()]
    with tempfile.TemporaryDirectory() as scratch:
        for image, question in {question["image"]: question for question in questions}.items():
            target = out / image
            if "package" in question:
                directory = Path(scratch, question["package"])
                if not directory.exists():
                    unpack(question["package"], directory)
                source = directory / question["member"]
            else:
                source = streets / target.name
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
    shutil.copyfile(QUESTIONS, out / QUESTIONS.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "streets", type=Path, metavar="STREETS_DIRECTORY", help="holds 00752.jpg and the rest"
    )
    parser.add_argument("out", type=Path, metavar="OUT_DIRECTORY")
    arguments = parser.parse_args()
    gather(arguments.streets, arguments.out)


if __name__ == "__main__":
    main()
