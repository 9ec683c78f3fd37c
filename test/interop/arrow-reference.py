"""Reads and writes gradient chunks with pyarrow. Takes a JSON list of requests, with bytes in hex.

An empty request is answered with the names of the other columns that can be written.
"""

import json
import struct
import sys
import zlib

import numpy as np
import pyarrow as pa

TYPES = {"F32": pa.float32(), "F16": pa.float16(), "BF16": pa.uint16()}
BLOCK = np.dtype([("scale", "<f4"), ("codes", "i1", 256)])


def column_of(kind, item):
    return lambda rows: pa.array([item(i) for i in range(rows)], kind)


def zeros_of(kind):
    return lambda rows: pa.Array.from_buffers(kind, rows, [None, pa.py_buffer(bytes(rows * kind.byte_width))])


def union_of(is_dense, *children):
    def make(rows):
        kinds = pa.array([i % len(children) for i in range(rows)], pa.int8())
        arrays = [OTHERS[name](rows) for name in children]
        if is_dense:
            return pa.UnionArray.from_dense(kinds, pa.array(range(rows), pa.int32()), arrays)
        return pa.UnionArray.from_sparse(kinds, arrays)

    return make


def runs_of(child):
    return lambda rows: pa.RunEndEncodedArray.from_arrays(pa.array(range(1, rows + 1), pa.int32()), OTHERS[child](rows))


def dictionary_of(child):
    return lambda rows: pa.DictionaryArray.from_arrays(pa.array([0] * rows, pa.int8()), OTHERS[child](1))


def struct_of(*children):
    return lambda rows: pa.StructArray.from_arrays([OTHERS[name](rows) for name in children], list(children))


def long_text(i):
    return f"too long to be inline {i}"


FIXED = [
    *(pa.uint64(), pa.float16(), pa.float64(), pa.binary(3), pa.date32(), pa.date64(), pa.time32("s"), pa.time64("ns")),
    *(pa.timestamp("us", "UTC"), pa.duration("ms"), pa.month_day_nano_interval()),
    *(pa.decimal32(5), pa.decimal64(12), pa.decimal128(20), pa.decimal256(50)),
]
BYTES = [pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view()]
LISTS = [pa.list_, pa.large_list, pa.list_view, pa.large_list_view]
# Columns of every type, alone and nested, to stand beside the values. Each is a function of the count of rows.
OTHERS = {
    **{str(kind): zeros_of(kind) for kind in FIXED},
    **{str(kind): column_of(kind, long_text) for kind in BYTES},
    **{of.__name__: column_of(of(pa.string_view()), lambda i: [long_text(i)] * (i % 3)) for of in LISTS},
    "index": column_of(pa.int32(), lambda i: i),
    "null": column_of(pa.null(), lambda i: None),
    "bool": column_of(pa.bool_(), lambda i: True),
    "pair": column_of(pa.list_(pa.float32(), 2), lambda i: [i, None]),
    "decoy": column_of(pa.struct([("value", pa.float32())]), lambda i: {"value": -1}),
    "map": column_of(pa.map_(pa.string(), pa.int8()), lambda i: [("key", 1)]),
    "uuid": lambda rows: pa.ExtensionArray.from_storage(pa.uuid(), zeros_of(pa.binary(16))(rows)),
    "tensor": lambda rows: pa.ExtensionArray.from_storage(
        pa.fixed_shape_tensor(pa.float32(), [2]), OTHERS["pair"](rows)
    ),
    "sparse union": union_of(False, "index", "string_view"),
    "dense union": union_of(True, "null", "list_view", "sparse union"),
    "runs": runs_of("index"),
    "runs of views": runs_of("string_view"),
    "dictionary": dictionary_of("string"),
    "dictionary of views": dictionary_of("list_view"),
    "struct": struct_of("dense union", "runs", "dictionary of views", "binary_view"),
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


def write(values, dtype, before=(), after=(), batchRows=None, padMagic=False, withNull=False, noteBytes=0, **options):
    data = bytes.fromhex(values)
    rows = len(data) // TYPES[dtype].byte_width
    validity = pa.py_buffer(b"\xfe" * rows) if withNull else None
    column = pa.Array.from_buffers(TYPES[dtype], rows, [validity, pa.py_buffer(data)])
    names = [*before, "value", *after]
    columns = [column if name == "value" else OTHERS[name](rows) for name in names]
    fields = [pa.field(name, each.type, withNull or name != "value") for name, each in zip(names, columns, strict=True)]
    metadata = {**({"dtype": dtype} if dtype == "BF16" else {}), **({"note": "x" * noteBytes} if noteBytes else {})}
    schema = pa.schema(fields, metadata=metadata or None)
    version = pa.ipc.MetadataVersion[options.pop("version", "V5")]
    options = pa.ipc.IpcWriteOptions(metadata_version=version, **options)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, schema, options=options) as writer:
        writer.write_table(pa.table(columns, schema=schema), max_chunksize=batchRows)
    file = sink.getvalue().to_pybytes()
    return (pad_magic(file) if padMagic else file).hex()


def answer(request):
    if "chunk" in request:
        return read(**request)
    return write(**request) if request else list(OTHERS)


json.dump([answer(request) for request in json.load(sys.stdin)], sys.stdout)
