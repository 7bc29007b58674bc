"""Checks that an install, a checkpoint or a server is set up for Harmony. None loads weights."""
