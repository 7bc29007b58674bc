"""Adapters for the hosts that run the model. Nothing below this package imports a host."""
