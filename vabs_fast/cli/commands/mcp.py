"""`vabs mcp`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from vabs_fast.cli.options import Effort, LatencyBudget, ModelOptions, SearchOptions
from vabs_fast.errors import require_extra


def serve_mcp(
    *,
    directories: Annotated[
        list[Path], Argument(exists=True, file_okay=False, help="The tools read only the files under these.")
    ],
    effort: Effort = "medium",
    latency_budget: LatencyBudget = None,
    model: ModelOptions,
    search: SearchOptions,
) -> None:
    """Serve ask, find and extract to an agent, as MCP tools over stdio."""
    require_extra("mcp", "mcp", "the MCP server")
    from vabs_fast.integrations.mcp import create_mcp_server

    create_mcp_server(model.load, search.config(), directories, effort, latency_budget).run("stdio")
