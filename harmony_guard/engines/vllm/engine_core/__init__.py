"""What runs in vLLM's engine, beside its scheduler."""
