"""Choosing the keys of sparse attention in Mosaic GPU: their `scores`, and then the `best`."""
