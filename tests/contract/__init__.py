"""What a client can count on, with the plugin and through the gateway alike, on real vLLM."""
