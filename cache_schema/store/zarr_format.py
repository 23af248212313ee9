"""The bytes of the Zarr v3 nodes that a cache holds. docs/format.md is the specification.

Written directly rather than through zarr-python, which holds a whole shard in memory to write it, never syncs,
and reads a missing chunk as zeros. The tests read every kind of node back with zarr and tensorstore.
"""

import json
from collections.abc import Sequence

import google_crc32c
import numpy as np
from numcodecs import blosc, zstd

from ..recipe import Codec, Config

METADATA = "zarr.json"
ZSTD_LEVEL = 1
CHECKSUM_BYTES = 4
# The CRC-32C of any bytes followed by their own little-endian CRC-32C.
_INTACT = 0x48674BC7

_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC = {"name": "crc32c"}
_LZ4_LEVEL = 5
_MAX_BYTES_PER_NONZERO = 2.5
_MIN_LZ4_DENSITY = 0.25  # a sparser chunk, as most of VGG16's are, would only be compressed twice


def _codecs(codec: Codec, dtype: np.dtype) -> list[Config]:
    lz4 = {"cname": "lz4", "clevel": _LZ4_LEVEL, "shuffle": "bitshuffle", "typesize": dtype.itemsize, "blocksize": 0}
    configuration = lz4 if codec == "blosc" else {"level": ZSTD_LEVEL, "checksum": False}
    return [_BYTES, {"name": codec, "configuration": configuration}, _CRC]


def checksum(data: bytes) -> int:
    return google_crc32c.value(data)


def with_checksum(data: bytes) -> bytes:
    return data + checksum(data).to_bytes(CHECKSUM_BYTES, "little")


def stored_checksum(chunk: bytes) -> int:
    return int.from_bytes(chunk[-CHECKSUM_BYTES:], "little")


def is_intact(chunk: bytes) -> bool:
    return checksum(chunk) == _INTACT


def compress(values: np.ndarray, codec: Codec) -> bytes:
    """Return a chunk without its checksum. `values` must be contiguous."""
    return _blosc_frame(values) if codec == "blosc" else zstd.compress(values, ZSTD_LEVEL)


def encode_chunk(values: np.ndarray, codec: Codec = "zstd") -> bytes:
    return with_checksum(compress(np.ascontiguousarray(values), codec))


def join_chunks(frames: Sequence[bytes], checksums: Sequence[int]) -> bytes:
    """Return each frame followed by its checksum. For a megabyte or more, `join` copies without the GIL."""
    pieces = [b""] * (2 * len(frames))
    pieces[::2] = frames
    pieces[1::2] = [value.to_bytes(CHECKSUM_BYTES, "little") for value in checksums]
    return b"".join(pieces)


def _blosc_frame(values: np.ndarray) -> bytes:
    """Bit planes under LZ4 decode three times as fast as zstd, but a zero takes as much room as any other value.

    So sparse chunks use zstd. A frame names its own compressor, and every Blosc reader follows that.
    """
    nonzero = np.count_nonzero(values.view(f"u{values.itemsize}"))
    if nonzero >= _MIN_LZ4_DENSITY * values.size:
        frame = blosc.compress(values, b"lz4", _LZ4_LEVEL, blosc.BITSHUFFLE)
        # The default rounding takes under a byte a value. Such a chunk keeps the fast frame if a third is not zero.
        if len(frame) <= _MAX_BYTES_PER_NONZERO * nonzero or len(frame) <= values.size <= 3 * nonzero:
            return frame
    return blosc.compress(values, b"zstd", ZSTD_LEVEL, blosc.NOSHUFFLE, values.nbytes)


def decode_chunk(chunk: bytes, out: np.ndarray, codec: Codec = "zstd") -> None:
    (blosc if codec == "blosc" else zstd).decompress(memoryview(chunk)[:-CHECKSUM_BYTES], out)


def encode_shard_index(lengths: Sequence[int]) -> bytes:
    """The end of a shard whose chunks lie back to back."""
    sizes = np.asarray(lengths, "<u8")
    return with_checksum(np.stack([np.cumsum(sizes) - sizes, sizes], axis=1).tobytes())


def shard_index_bytes(chunks: int) -> int:
    return 16 * chunks + CHECKSUM_BYTES


def decode_shard_index(data: bytes) -> np.ndarray:
    """[chunks, 2] offset and length."""
    return np.frombuffer(data[:-CHECKSUM_BYTES], "<u8").reshape(-1, 2)


def chunk_key(dimensions: int) -> str:
    """The one data file of an array: every array is a single chunk or a single shard."""
    return "c" + ".0" * dimensions


def array_metadata(shape: Sequence[int], dtype: np.dtype, codec: Codec = "zstd", *, sharded: bool) -> bytes:
    """A sharded array has one inner chunk a row."""
    codecs = _codecs(codec, dtype)
    sharding = {"chunk_shape": [1, *shape[1:]], "codecs": codecs, "index_codecs": [_BYTES, _CRC]}
    return _encode(
        node_type="array",
        shape=list(shape),
        data_type=dtype.name,
        chunk_grid={"name": "regular", "configuration": {"chunk_shape": [max(size, 1) for size in shape]}},
        chunk_key_encoding={"name": "default", "configuration": {"separator": "."}},
        # NaN, so that a reader that ignores our records still cannot mistake a lost shard for features.
        fill_value={"f": "NaN", "b": False}.get(dtype.kind, 0),
        codecs=[{"name": "sharding_indexed", "configuration": sharding}] if sharded else codecs,
    )


def group_metadata(record: Config | None = None) -> bytes:
    """A group, with a checksummed record in its attributes if one is given."""
    if record is None:
        return _encode(node_type="group")
    text = json.dumps(record, sort_keys=True, separators=(",", ":"))
    return _encode(node_type="group", attributes={"roicache": record, "crc32c": checksum(text.encode())})


def parse_record(data: bytes) -> Config | None:
    """The record of a group, or None if any byte is not as `group_metadata` wrote it."""
    try:
        record = json.loads(data)["attributes"]["roicache"]
    except (ValueError, KeyError, TypeError):
        return None
    return record if group_metadata(record) == data else None


def _encode(**fields: object) -> bytes:
    return json.dumps({"zarr_format": 3, **fields}, sort_keys=True, separators=(",", ":")).encode()
