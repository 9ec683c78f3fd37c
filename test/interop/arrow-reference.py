"""Reads and writes gradient chunks with pyarrow. Takes a JSON list of requests, with bytes in hex."""

import json
import struct
import sys
import zlib

import numpy as np
import pyarrow as pa

TYPES = {"F32": pa.float32(), "F16": pa.float16(), "BF16": pa.uint16()}
BLOCK = np.dtype([("scale", "<f4"), ("codes", "i1", 256)])
# Columns of every layout, to stand before the values.
OTHERS = {
    "index": (pa.int32(), lambda i: i),
    "nothing": (pa.null(), lambda i: None),
    "text": (pa.string(), str),
    "view": (pa.string_view(), lambda i: f"too long to be inline {i}"),
    "label": (pa.dictionary(pa.int8(), pa.string()), lambda i: "same"),
    "list": (pa.large_list(pa.bool_()), lambda i: [True] * (i % 3)),
    "pair": (pa.list_(pa.float32(), 2), lambda i: [i, None]),
    "nested": (pa.struct([("value", pa.float32())]), lambda i: {"value": -1}),
    "map": (pa.map_(pa.string(), pa.int8()), lambda i: [("key", 1)]),
}


def read(chunk):
    data = bytes.fromhex(chunk)
    index, total, length, checksum = struct.unpack_from("<4I", data)
    file = data[16:]
    assert (length, checksum) == (len(file), zlib.crc32(file))
    table = pa.ipc.open_file(file).read_all()
    table.validate(full=True)
    assert pa.ipc.open_stream(file[8:]).read_all().shape == table.shape
    (field,) = table.schema
    dtype = table.schema.metadata[b"dtype"].decode()
    values = table["value"].to_numpy()
    if dtype == "INT8":
        blocks = values.view(BLOCK)
        codes = blocks["codes"]
        reserved = [codes == -128, codes == 127, codes == -127]
        values = np.select(reserved, [np.nan, np.inf, -np.inf], codes * blocks["scale"][:, None]).astype("<f4")
    return {"place": [index, total], "field": str(field), "dtype": dtype, "values": values.tobytes().hex()}


def pad_magic(file):
    """Pads the magic to 64 bytes, as arrow-rs does, and moves the footer's offsets to match."""
    data = bytearray(file[:8] + bytes(56) + file[8:])

    def number(form, at):
        return struct.unpack_from(form, data, at)[0]

    footer = len(data) - 10 - number("<i", len(data) - 10)
    table = footer + number("<I", footer)
    batches = table + number("<H", table - number("<i", table) + 10)
    batches += number("<I", batches)
    for at in range(batches + 4, batches + 4 + 24 * number("<I", batches), 24):
        struct.pack_into("<q", data, at, number("<q", at) + 56)
    assert pa.ipc.open_file(bytes(data)).read_all().shape == pa.ipc.open_file(file).read_all().shape
    return bytes(data)


def write(values, dtype, others=(), batchRows=None, compression=None, legacy=False, padMagic=False, withNull=False):
    data = bytes.fromhex(values)
    rows = len(data) // TYPES[dtype].byte_width
    validity = pa.py_buffer(b"\xfe" * rows) if withNull else None
    column = pa.Array.from_buffers(TYPES[dtype], rows, [validity, pa.py_buffer(data)])
    columns = [pa.array([OTHERS[name][1](i) for i in range(rows)], OTHERS[name][0]) for name in others]
    fields = [pa.field(name, OTHERS[name][0]) for name in others] + [pa.field("value", TYPES[dtype], nullable=withNull)]
    schema = pa.schema(fields, metadata={"dtype": dtype} if dtype == "BF16" else None)
    options = pa.ipc.IpcWriteOptions(compression=compression, use_legacy_format=legacy)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, schema, options=options) as writer:
        writer.write_table(pa.table([*columns, column], schema=schema), max_chunksize=batchRows)
    file = sink.getvalue().to_pybytes()
    return (pad_magic(file) if padMagic else file).hex()


json.dump([read(**request) if "chunk" in request else write(**request) for request in json.load(sys.stdin)], sys.stdout)
