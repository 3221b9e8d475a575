"""Fusewright: an inference compiler that checks its own work."""
