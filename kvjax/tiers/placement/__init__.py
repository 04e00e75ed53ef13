"""What to move between the device, the host and storage, and when. Never imports JAX."""
