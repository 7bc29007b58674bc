"""Compare how often a model breaks the format with and without the guard.

A `plan.Run` turns a `workload` into seeded trials. The `runner` has a `server` or a `local` model
play each trial in each arm, and the `store` keeps what came back, ungraded. Everything after
that (`grading`, `results`, `terminal`, `report`) is a function of the stored files.
"""
