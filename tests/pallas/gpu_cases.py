"""Cases that the Mosaic GPU kernels must accept, beyond those that all back ends share."""

ATTENTION = []
WRITE = []
CACHE_INDICES = []
LAST_LOC = []
