"""vLLM's real scheduler over a KV cache with gpt-oss's layout. The stand-in itself has no cache."""
