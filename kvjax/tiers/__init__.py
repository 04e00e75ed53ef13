"""Carries out copy plans: the pinned host pool and the storage back ends."""
