"""Compare how often a model breaks the format with and without the guard.

A `plan.Run` turns a `workload` into seeded trials. The `runner` sends each trial in each arm to a
`server` or a `local` model, and the `store` keeps what came back, ungraded. Everything after
that (`grading`, `results`, `terminal`, `report`) is a function of the stored files.
"""
