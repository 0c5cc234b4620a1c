"""`ask(schema=...)`: reads the fields of a JSON Schema from a page, each with its evidence."""
