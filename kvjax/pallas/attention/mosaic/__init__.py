"""What the attention kernels for NVIDIA cards share.

Each is one persistent kernel for decode, prefill and MLA. `config` cuts the queries into tiles,
`schedule` gives every thread block the same amount of work, `softmax` is the arithmetic between
the two matrix products, `merge` joins the results that were computed in parts, and `launch` runs
it all. An architecture's own folder says how keys reach shared memory, and how they are multiplied.
"""
