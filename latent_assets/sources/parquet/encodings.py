"""This module decodes the parts of a Parquet page: its Thrift header, its integers, and Snappy."""

from collections.abc import Iterator
from itertools import repeat
from typing import IO, Any

from latent_assets.sources.streams import chunks_of

_MAX_VARINT_BITS = 70
# A page's header uses these types of Thrift's compact protocol.
_TRUE, _FALSE, _I32, _I64, _BINARY, _STRUCT = 1, 2, 5, 6, 8, 12
_MAX_STRUCT_DEPTH = 8
_MAX_SKIPPED_BYTES = 2**26

# Snappy allows longer back-references, but the usual compressors work in blocks of this size.
_WINDOW_BYTES = 2**16
_MAX_PIECE_BYTES = 2**21
_LONGEST_SHORT_LITERAL = 60
_TAG_OF_LONGEST_LITERAL = b"\xfc"


class CannotStreamError(Exception):
    """A page is damaged, or is written in a way that only Arrow reads."""


def read_exactly(stream: IO[bytes], size: int) -> bytes:
    if size < 0 or len(data := stream.read(size)) != size:
        raise CannotStreamError("a page ends early")
    return data


def read_integer(stream: IO[bytes], size: int) -> int:
    return int.from_bytes(read_exactly(stream, size), "little")


def read_varint(stream: IO[bytes]) -> int:
    value = 0
    for shift in range(0, _MAX_VARINT_BITS, 7):
        byte = read_integer(stream, 1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise CannotStreamError("an integer has no end")


def read_struct(stream: IO[bytes], depth: int = 0) -> dict[int, Any]:
    """Read a struct in Thrift's compact protocol, and return its fields by their numbers."""
    fields: dict[int, Any] = {}
    number = 0
    while start := read_integer(stream, 1):
        step, kind = divmod(start, 16)
        number = number + step if step else _read_signed(stream)
        if kind in (_TRUE, _FALSE):
            fields[number] = kind == _TRUE
        elif kind in (_I32, _I64):
            fields[number] = _read_signed(stream)
        elif kind == _STRUCT and depth < _MAX_STRUCT_DEPTH:
            fields[number] = read_struct(stream, depth + 1)
        elif kind == _BINARY and (size := read_varint(stream)) <= _MAX_SKIPPED_BYTES:
            read_exactly(stream, size)  # Only statistics have this type, and they are not needed.
        else:
            raise CannotStreamError("a page's header has an unknown field")
    return fields


def read_runs(stream: IO[bytes], bits: int) -> Iterator[int]:
    """Yield integers of this many bits from Parquet's RLE/bit-packing hybrid encoding."""
    while True:
        count, is_packed = divmod(read_varint(stream), 2)
        if not is_packed:
            yield from repeat(read_integer(stream, (bits + 7) // 8), count)
            continue
        for _ in range(count):
            group = read_integer(stream, bits)  # A group of eight integers takes `bits` bytes.
            yield from ((group >> (bits * index)) % 2**bits for index in range(8))


def _read_signed(stream: IO[bytes]) -> int:
    half, is_negative = divmod(read_varint(stream), 2)
    return -half - 1 if is_negative else half


def _element_sizes(tag: int) -> tuple[int, int | None]:
    """Return an element's encoded and decoded size, or (header size, None) for a long literal."""
    upper, kind = divmod(tag, 4)
    if kind == 0 and upper >= _LONGEST_SHORT_LITERAL:
        return 2 + upper - _LONGEST_SHORT_LITERAL, None
    return [(upper + 2, upper + 1), (2, upper % 8 + 4), (3, upper + 1), (5, upper + 1)][kind]


_ELEMENT_SIZES = [_element_sizes(tag) for tag in range(256)]


def unpack_snappy(stream: IO[bytes]) -> Iterator[bytes]:
    """Decompress raw Snappy data incrementally, which Snappy's libraries cannot do.

    The data is a series of elements, each either a literal or a copy of earlier output. This
    function only splits the series between elements, and Arrow decompresses each piece. The tail of
    the earlier output is prepended to each piece as a literal, so that back-references resolve.
    """
    import pyarrow

    remaining = read_varint(stream)
    window = packed = b""
    for chunk in chunks_of(stream):
        packed += chunk
        while (sizes := _first_piece(packed)) != (0, 0):
            end, size = sizes
            whole_size = len(window) + size
            piece = b"".join([_varint(whole_size), _literal(window), packed[:end]])
            unpacked = pyarrow.decompress(piece, whole_size, "snappy", asbytes=True)
            yield unpacked[len(window) :]
            window, packed, remaining = unpacked[-_WINDOW_BYTES:], packed[end:], remaining - size
        if len(packed) > _MAX_PIECE_BYTES:
            raise CannotStreamError("a literal is longer than a piece")
    if packed or remaining:
        raise CannotStreamError("a page has another size than it states")


def _first_piece(packed: bytes) -> tuple[int, int]:
    """Return the compressed and decompressed size of a leading run of complete elements."""
    end = size = 0
    available = len(packed)
    while end < available and size < _MAX_PIECE_BYTES:
        step, output = _ELEMENT_SIZES[packed[end]]
        if output is None:
            output = int.from_bytes(packed[end + 1 : end + step], "little") + 1
            step += output
        if end + step > available:
            break
        end += step
        size += output
    return end, size


def _literal(data: bytes) -> bytes:
    if not data:
        return b""
    return _TAG_OF_LONGEST_LITERAL + (len(data) - 1).to_bytes(4, "little") + data


def _varint(value: int) -> bytes:
    rest, lowest = divmod(value, 0x80)
    return bytes([lowest | 0x80]) + _varint(rest) if rest else bytes([lowest])
