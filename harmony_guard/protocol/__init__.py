"""The Harmony format as data: tokens, message forms, what a turn may do, and what can go wrong."""
