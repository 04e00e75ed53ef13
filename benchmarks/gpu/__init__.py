"""The GPU kernels beside FlashAttention-3, SGLang's Triton kernels and torch."""
