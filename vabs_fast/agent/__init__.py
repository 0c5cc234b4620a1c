"""AdaTooler-V: the model thinks, then answers or calls a tool, and sees what the tool gives."""
