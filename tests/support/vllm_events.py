"""Decodes a batch of events as a subscriber of vLLM's does, with vLLM's own classes.

Usage: `python -m tests.support.vllm_events vllm FOLDER HEX`. See `real_engines.py`.
"""

import json
import sys

import msgspec

from tests.support.real_engines import expose, import_vllm

if __name__ == "__main__":
    expose(*sys.argv[1:3])
    import_vllm()
    from vllm.distributed.kv_events import KVEventBatch

    batch = msgspec.msgpack.decode(bytes.fromhex(sys.argv[3]), type=KVEventBatch)
    events = [(type(event).__name__, msgspec.structs.asdict(event)) for event in batch.events]
    print(json.dumps([batch.data_parallel_rank, events]))
