"""`vabs doctor`."""

import json
from dataclasses import asdict

import typer

from vabs_fast.cli.options import Device, Dtype, JsonFlag


def check_installation(device: Device = None, dtype: Dtype = None, as_json: JsonFlag = False) -> None:
    """Show the versions and each op's kernel, and check each op against its reference implementation."""
    from vabs_fast.cli.diagnostics import run_diagnostics

    report = run_diagnostics(device, dtype)
    print(json.dumps({**asdict(report), "ok": report.ok}) if as_json else report)
    if not report.ok:
        raise typer.Exit(1)
