"""The steps of the default mode. Each module offers them for one kind of question."""
