from pathlib import Path

from bench.gpu_check import (
    REPORTED_TEST_MODULES,
    Step,
    list_gpu_test_files,
    run_steps,
    summarize_test_modules,
)


def test_later_steps_run_after_a_failure_and_a_timeout(tmp_path, capsys):
    plan = [
        Step("hang", ["-c", "import time; time.sleep(600)"], 0.2),
        Step("fail", ["-c", "raise SystemExit('the cause')"], 60),
        Step("pass", ["-c", "pass"], 60),
    ]
    assert not run_steps(plan, 120.2, tmp_path)
    output = capsys.readouterr().out
    assert "the cause" in output
    assert [line.split()[:2] for line in output.splitlines()[-3:]] == [
        ["hang", "TIMED"],
        ["fail", "FAILED"],
        ["pass", "ok"],
    ]
    assert run_steps(plan[2:], 60, tmp_path)


def test_module_whose_tests_all_skip_is_reported_as_not_run(tmp_path):
    (report := tmp_path / "tests.xml").write_text(
        """<testsuite>
        <testcase classname="tests.integrations.test_accelerate"/>
        <testcase classname="tests.integrations.test_accelerate"><failure/></testcase>
        <testcase classname="tests.models.test_quantized"><skipped/></testcase>
        </testsuite>"""
    )
    outcomes = [text for _, text in summarize_test_modules(report)]
    assert outcomes == ["1 passed, 1 failure", "NOT RUN, 1 skipped", "NOT RUN"]


def test_only_files_with_gpu_tests_are_collected():
    modules = {Path(path).stem for path in list_gpu_test_files()}
    assert modules >= {"test_triton_match", "test_jpeg_gpu", *REPORTED_TEST_MODULES.values()}
    assert not modules & {"test_mcp", "test_controls", "test_gpu_check"}
