"""Helpers for unit tests of jitted steps."""
