"""The guard as an HTTP server in front of an engine that has no plugin.

client -> admission -> app -> planning  the prompt and the plan
                           -> turns     reads each turn, for an API's writer
                           -> sampler   checks each token, and draws an illegal one again
                           -> adapters -> leases, upstream -> the engine's raw completions route
"""
