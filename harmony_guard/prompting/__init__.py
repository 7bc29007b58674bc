"""What the model reads.

    an API's reader -> history -> Conversation -> messages -> tokens
                                                  (schemas)

Each step does as stock vLLM does, up to a fault. There it asks a `Fixes`, which notes the fault
and says whether to depart from stock. So a prompt with no fault is stock's, token for token.
"""
