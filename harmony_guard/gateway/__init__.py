"""The guard as an HTTP server in front of an engine that has no plugin.

client -> door -> app -> planning    the prompt and the plan
                      -> completion  reads the turn, and writes OpenAI's reply
                      -> sampler     checks each token, and draws an illegal one again
                      -> adapters -> upstream -> the engine's raw completions route
"""
