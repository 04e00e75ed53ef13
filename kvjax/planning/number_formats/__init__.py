"""Number formats: how a row of numbers becomes bytes. Each format is one file.

`kvjax.planning.dtypes.NUMBER_FORMATS` lists those that `kv_dtype` can name.
"""
