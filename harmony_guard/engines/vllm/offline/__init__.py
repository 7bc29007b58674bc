"""The front end in an offline `LLM`."""
