"""RGB spaces from their published chromaticities: an ICC profile, and the way to sRGB by hand."""

import struct
from typing import NamedTuple

import numpy as np

D65, D50 = np.array([0.95047, 1, 1.08883]), np.array([0.9642, 1, 0.8249])
BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)
LEVELS = np.linspace(0, 1, 256)
SRGB_CURVE = np.where(LEVELS <= 0.04045, LEVELS / 12.92, ((LEVELS + 0.055) / 1.055) ** 2.4)


class Space(NamedTuple):
    primaries: list
    curve: np.ndarray
    """The linear light of each of 256 levels."""

    def to_xyz(self):
        columns = np.array([(x, y, 1 - x - y) for x, y in self.primaries]).T
        return columns * np.linalg.solve(columns, D65)

    def to_srgb(self, colour):
        linear = np.linalg.solve(SRGB.to_xyz(), self.to_xyz() @ self.curve[list(colour)])
        return np.interp(linear, SRGB_CURVE, range(256))

    def profile(self):
        def fixed(values):
            return np.rint(values * 65536).astype(">i4").tobytes()

        scales = (BRADFORD @ D50) / (BRADFORD @ D65)
        adapted = np.linalg.inv(BRADFORD) @ np.diag(scales) @ BRADFORD @ self.to_xyz()
        curve = (
            b"curv" + struct.pack(">4xI", 256) + np.rint(self.curve * 65535).astype(">u2").tobytes()
        )
        tags = {b"wtpt": b"XYZ \0\0\0\0" + fixed(D50)}
        for channel, column in zip([b"r", b"g", b"b"], adapted.T, strict=True):
            tags |= {channel + b"XYZ": b"XYZ \0\0\0\0" + fixed(column), channel + b"TRC": curve}
        table, end = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
        for name, data in tags.items():
            table += name + struct.pack(">II", end, len(data))
            end += len(data)
        header = struct.pack(">I4xI12s12x4s28x", end, 0x02100000, b"mntrRGB XYZ ", b"acsp")
        return (header + fixed(D50)).ljust(128, b"\0") + table + b"".join(tags.values())


SRGB = Space([(0.64, 0.33), (0.30, 0.60), (0.15, 0.06)], SRGB_CURVE)
ADOBE_RGB = Space([(0.64, 0.33), (0.21, 0.71), (0.15, 0.06)], LEVELS ** (563 / 256))
DISPLAY_P3 = Space([(0.68, 0.32), (0.265, 0.69), (0.15, 0.06)], SRGB_CURVE)
