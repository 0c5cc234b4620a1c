"""One module for each `vabs` command. Slow imports are inside the commands, so that `--help` is fast."""
