"""Reading what an offline wandb run stored."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record


def wandb_records(path):
    """A .wandb file is a 7-byte header, and then a LevelDB log of protobuf records. A kill may cut it short."""
    data, at, record, block = path.read_bytes(), 7, b"", 32768
    while at + 7 <= len(data):
        if block - at % block < 7:
            at += block - at % block
            continue
        _checksum, size, kind = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4) and at <= len(data):  # A whole record, or the last part of one.
            yield Record.FromString(record)
            record = b""


def wandb_history(path):
    for record in wandb_records(path):
        if items := record.history.item:
            yield {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
