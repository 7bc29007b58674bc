"""Token masks that keep a turn well-formed. Nothing here knows a host."""
