"""What runs in vLLM's API server, or in the process of an offline `LLM`."""
