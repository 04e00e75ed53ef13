"""A reader for each family that the common fields do not describe in full.

To add one, write a function that calls `stack` with the family's layer pattern and state, and
register it under its `model_type`. Families that are not here are read by `stack` alone.
"""

# These three register their readers.
from kvjax.planning.hf.families import attending, compressed, recurrent  # noqa: F401
from kvjax.planning.hf.families.encoders import encoder, encoder_decoder
from kvjax.planning.hf.families.registry import READERS, Reader

__all__ = ["READERS", "Reader", "encoder", "encoder_decoder"]
