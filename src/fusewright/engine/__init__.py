"""Compiling a model into an engine, and running it."""
