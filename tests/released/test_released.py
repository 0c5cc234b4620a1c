"""What release 0.1.0 wrote still opens, and what it printed is still printed.

That release wrote everything in files/, with the tiny SmolVLM as `tiny` and the commands that the tests give.
The journals are those of `BATCH_COMMANDS`. Never write any of them again with later code.
"""

import json
import shutil
from pathlib import Path

import pytest

import vabs_fast
from vabs_fast.cli.main import main
from vabs_fast.evaluate.readers.custom import read_custom
from vabs_fast.evaluate.results import read_results
from vabs_fast.scoring.calibration.profile import Profile, Scale, get_profile_path
from vabs_fast.train.conversations import read_conversations
from vabs_fast.train.verify_set import read_verify_set

FILES = Path(__file__).with_name("files")
MODEL = "--model tiny --device cpu --dtype float32"
BRIEF = f"{MODEL} --set depth=1 --set max_new_tokens=2 --set turn_tokens=8 --set max_calls=1"
ASK = f"ask photos/a.jpg Which? --option red --option white --target van --beam-width 1 {BRIEF}"

BATCH_COMMANDS = {
    "table.csv": f"batch questions.csv --out table.csv --mode search {BRIEF}",
    "directory.csv": f"batch photos Which? --option red --option white --out directory.csv {BRIEF}",
}


@pytest.fixture
def vabs(checkpoint, tmp_path, monkeypatch, capsys):
    """Runs a command in a copy of the files, and returns what it printed."""
    monkeypatch.chdir(shutil.copytree(FILES, tmp_path / "files"))
    Path("tiny").symlink_to(checkpoint("smolvlm"))
    # The checkpoint's bytes depend on the installed transformers.
    weights = read_results(FILES / "direct.jsonl")[0]["settings"]["weights"]
    monkeypatch.setattr("vabs_fast.evaluate.worker._hash_weights", lambda _: weights)

    def run(command, expected_status=0):
        assert main(command.split()) == expected_status
        stdout, stderr = capsys.readouterr()
        return stderr if expected_status else stdout

    return run


@pytest.fixture
def stored_profile(loaded, tmp_path, monkeypatch):
    """Install the release's profile as the tiny SmolVLM's."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (path := get_profile_path(loaded("smolvlm").backend)).parent.mkdir(parents=True)
    shutil.copy(FILES / "profile.json", path)


def stored(name):
    return json.loads((FILES / name).read_text())


def leaves(value, path=()):
    """Each plain value in some JSON, by the keys and indices that lead to it."""
    if not isinstance(value, dict | list):
        return {path: value}
    entries = value.items() if isinstance(value, dict) else enumerate(value)
    return {place: leaf for key, entry in entries for place, leaf in leaves(entry, (*path, key)).items()}


def typed_fields(value):
    return {
        (tuple(key for key in path if isinstance(key, str)), type(v)) for path, v in leaves(value).items()
    }


def test_a_report_gives_the_same_figures(vabs):
    then = leaves(stored("report.json"))
    now = leaves(json.loads(vabs("report direct.jsonl search.jsonl agent.jsonl auto.jsonl --json")))
    # Two of the questions share an image. That release's intervals ignored this, and were too narrow.
    lows, highs = (
        {path: then.pop(path) for path in list(then) if path[-1] == end} for end in ("low", "high")
    )
    assert all(now[path] <= low for path, low in lows.items())
    assert all(now[path] >= high for path, high in highs.items())
    assert {path: now[path] for path in then} == pytest.approx(then)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((mode, f"custom questions.csv --mode {mode} {BRIEF}") for mode in ("direct", "search", "agent")),
        ("lakes", f"lakes --count 2 --mode heuristic {MODEL}"),
        ("needles", f"needles photos --count 1 --mode direct {BRIEF}"),
    ],
    ids=["direct", "search", "agent", "lakes", "needles"],
)
def test_an_evaluation_is_not_resumed_and_a_new_one_keeps_each_field(name, arguments, vabs):
    assert "item fingerprints" in vabs(f"eval {arguments} --out {name}.jsonl", expected_status=2)
    assert Path(f"{name}.jsonl").read_bytes() == (FILES / f"{name}.jsonl").read_bytes()
    vabs(f"eval {arguments} --limit 1 --out new.jsonl")
    released_line, new_line = (read_results(path)[0] for path in (FILES / f"{name}.jsonl", Path("new.jsonl")))
    assert (released_line.keys() - new_line.keys(), new_line["error"]) == (set(), None)


def test_a_report_says_that_it_cannot_pair_released_results_with_new_ones(vabs, caplog):
    vabs(f"eval custom questions.csv --mode search {BRIEF} --limit 1 --out new.jsonl")
    assert "on direct" not in vabs("report direct.jsonl new.jsonl")
    assert "not paired" in caplog.text


@pytest.mark.parametrize("name", BATCH_COMMANDS)
def test_a_batch_journal_resumes_in_a_later_release(name, vabs, stored_profile, monkeypatch):
    monkeypatch.setattr("vabs_fast.evaluate.runner.__version__", "9.0.0")
    Path(name).unlink()
    shutil.copy("photos/b.jpg", "photos/c.jpg")
    with open("questions.csv", "a") as questions:
        questions.write("new,photos/b.jpg,Which?,red | white,red,,van\n")
    vabs(BATCH_COMMANDS[name])
    released_lines, lines = (read_results(root / f".{name}.journal") for root in (FILES, Path()))
    assert (lines[:-1], lines[-1]["error"]) == (released_lines, None)
    released_rows, rows = ((root / name).read_bytes().splitlines() for root in (FILES, Path()))
    assert [row[: len(old)] for old, row in zip(released_rows, rows[:-1], strict=True)] == released_rows


def test_a_batch_journal_resumes_with_another_default_dtype_but_not_another_model(vabs):
    command = BATCH_COMMANDS["table.csv"].replace(" --dtype float32", "")
    journal = Path(".table.csv.journal")
    journal.write_text(journal.read_text().replace("on cpu, float32", "on cpu, int16"))
    vabs(command)
    Path("other").symlink_to(Path("tiny").resolve())
    assert "other settings" in vabs(command.replace("tiny", "other"), expected_status=2)


def test_a_profile_opens(checkpoint, stored_profile):
    expected = Profile(((0, 1), (1, 0)), Scale(-1.25, 2.5), Scale(-4.5, -2.75))
    assert vabs_fast.load(checkpoint("smolvlm"), dtype="float32").prepare() == expected


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("ask-search.json", f"{ASK} --mode search"),
        ("ask-agent.json", f"{ASK} --mode agent"),
        (
            "solve.json",
            f"solve jigsaw photos/a.jpg --grid 2x2 --mode heuristic --depth 1 --beam-width 1 {MODEL}",
        ),
    ],
    ids=["search", "agent", "solve"],
)
def test_to_dict_keeps_each_field_and_its_type(name, command, vabs):
    then, now = stored(name), json.loads(vabs(f"{command} --json"))
    assert now["format_version"] == then["format_version"]
    assert (then.keys() - now.keys(), typed_fields(then) - typed_fields(now)) == (set(), set())


def test_a_verification_set_opens():
    examples = read_verify_set(FILES / "verify/train.jsonl")
    assert [(each.kind, each.label) for each in examples] == [("perception", label) for label in "ABAB"]
    assert examples[0].prompt().parts[1] == examples[0].text


def test_conversations_open():
    (conversation,) = read_conversations(FILES / "cold/conversations.jsonl")
    assert conversation.texts[-1].endswith("<answer>B</answer>")
    assert [image.name for image in conversation.images] == ["000000.jpg"]


def test_scored_questions_open():
    def labelled(path):
        return [
            (item.id, item.question, item.orders, item.expected, item.metric) for item in read_custom(path)
        ]

    assert labelled(FILES / "benefit/scored.jsonl") == labelled(FILES / "questions.csv")
    assert [item.benefit for item in read_custom(FILES / "benefit/scored.jsonl")] == [1.0, -1.0, 0.0]


def test_distillation_is_not_resumed_and_keeps_its_conversations(vabs):
    command = f"data trajectories custom questions.csv --out cold --teacher search {BRIEF}"
    assert "item fingerprints" in vabs(command, expected_status=2)
    assert Path("cold/conversations.jsonl").read_bytes() == (FILES / "cold/conversations.jsonl").read_bytes()
