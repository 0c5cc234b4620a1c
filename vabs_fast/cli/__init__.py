"""The `vabs` command."""
