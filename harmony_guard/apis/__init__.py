"""The wire formats. Each module reads a body into a `Request`, and writes a turn as a reply.

They do no I/O, and know no host. `routes` says which module a path or a body belongs to.
"""
