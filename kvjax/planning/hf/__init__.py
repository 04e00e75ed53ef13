"""Reads Hugging Face configs. `model.read_model` is the way in."""
