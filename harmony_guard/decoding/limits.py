"""Bounds on what a request may ask for, and on what a JSON body may hold."""

MAX_WHITESPACE = 64
"""The longest run of whitespace between the tokens of a JSON body, or around it."""

MAX_SOURCE_BYTES = 2**20
"""The size of one schema, written compactly, or of one list of choices."""

MAX_DEPTH = 64
"""How deep schemas, or the groups of a regex or a grammar, may nest."""
