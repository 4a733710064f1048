"""This module has Triton kernels for group normalisation of channels-last features.

Each program handles a block of pixels and a block of adjacent channels, so its reads are coalesced.
The kernels compute in float32, whatever the tensors' dtypes. Passing None for an argument compiles
out the code that uses it.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl


@triton.jit
def _place(channels: int, lanes: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's image index, pixel block index and channel indices."""
    runs_of_channels = tl.cdiv(channels, lanes)
    channel = tl.program_id(0) % runs_of_channels * lanes + tl.arange(0, lanes)
    return tl.program_id(1).to(tl.int64), tl.program_id(0) // runs_of_channels, channel


@triton.jit
def _load_channels(row: tl.tensor, channel: tl.tensor, channels: int) -> tl.tensor:
    return tl.load(row + channel, channel < channels, other=0).to(tl.float32)[None, :]


@triton.jit
def _load_sum(
    terms: tl.tuple,
    image: tl.tensor,
    offsets: tl.tensor,
    is_inside: tl.tensor,
    channel: tl.tensor,
    channels: int,
) -> tl.tensor:
    """Sum the terms. Each is (values, gain) or (values, gain, bias, bias stride per image)."""
    total = tl.zeros(offsets.shape, tl.float32)
    for number in tl.static_range(len(terms)):
        term = terms[number]
        total += tl.load(term[0] + offsets, is_inside, other=0).to(tl.float32) * term[1]
        if len(term) > 2:
            total += _load_channels(term[2] + image * term[3], channel, channels)
    return total


@triton.jit(do_not_specialize=["pixels"])
def add_and_measure(
    terms: tl.tuple,
    out: tl.tensor,
    moments: tl.tensor,
    pixels: int,
    channels: int,
    chunk_size: tl.constexpr,
    rows: tl.constexpr,
    lanes: tl.constexpr,
) -> None:
    """Add the terms, write the sum to `out`, and write its moments to `moments`.

    `moments` is (images, chunks, 2, channels). For each chunk of pixels it gets the mean and the
    sum of squared deviations, by Welford's method.
    """
    image, chunk, channel = _place(channels, lanes)
    count = tl.zeros((rows, 1), tl.float32)
    mean = tl.zeros((rows, lanes), tl.float32)
    deviations = tl.zeros((rows, lanes), tl.float32)
    for start in range(0, chunk_size, rows):
        pixel = (chunk * chunk_size + start + tl.arange(0, rows))[:, None]
        is_inside = (pixel < pixels) & (channel < channels)[None, :]
        offsets = (image * pixels + pixel) * channels + channel[None, :]
        total = _load_sum(terms, image, offsets, is_inside, channel, channels)
        if out is not None:
            tl.store(out + offsets, total, is_inside)
        count += (pixel < pixels).to(tl.float32)
        step = tl.where(pixel < pixels, total - mean, 0)
        mean += step * (1 / tl.maximum(count, 1))
        deviations += step * (total - mean)
    chunk_mean = tl.sum(mean * count, 0) / tl.sum(count)
    spread = mean - chunk_mean[None, :]
    place = moments + (image * tl.cdiv(pixels, chunk_size) + chunk) * 2 * channels + channel
    tl.store(place, chunk_mean, channel < channels)
    tl.store(place + channels, tl.sum(deviations + count * spread * spread, 0), channel < channels)


@triton.jit(do_not_specialize=["pixels"])
def fold_into_groups(
    moments: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: float,
    affine: tl.tensor,
    pixels: int,
    channels: int,
    group_size: int,
    chunk_size: tl.constexpr,
    rows: tl.constexpr,
    lanes: tl.constexpr,
) -> None:
    """Turn one group's moments into the scale and shift that normalise each of its channels.

    `affine` is (images, 2, channels). The sums use float64 to avoid catastrophic cancellation.
    """
    image, chunks = tl.program_id(1).to(tl.int64), tl.cdiv(pixels, chunk_size)
    channel = tl.program_id(0) * group_size + tl.arange(0, lanes)
    is_in_group = tl.arange(0, lanes) < group_size
    sums = tl.zeros((rows, lanes), tl.float64)
    squares = tl.zeros((rows, lanes), tl.float64)
    start = 0
    while start < chunks:
        chunk = (start + tl.arange(0, rows))[:, None]
        is_inside = (chunk < chunks) & is_in_group[None, :]
        place = moments + (image * chunks + chunk) * 2 * channels + channel[None, :]
        means = tl.load(place, is_inside, other=0).to(tl.float64)
        count = tl.minimum(pixels - chunk * chunk_size, chunk_size).to(tl.float64)
        sums += count * means
        squares += count * means * means + tl.load(place + channels, is_inside, other=0)
        start += rows
    mean = tl.sum(sums) / pixels / group_size
    variance = tl.maximum(tl.sum(squares) / pixels / group_size - mean * mean, 0)
    scale = tl.load(weight + channel, is_in_group).to(tl.float64) / tl.sqrt(variance + epsilon)
    shift = tl.load(bias + channel, is_in_group).to(tl.float64) - mean * scale
    # A variance that has overflowed would give a scale of zero, and so hide the overflow.
    scale += variance * 0
    tl.store(affine + image * 2 * channels + channel, scale, is_in_group)
    tl.store(affine + (image * 2 + 1) * channels + channel, shift, is_in_group)


@triton.jit(do_not_specialize=["pixels", "width", "out_pixels", "out_width"])
def add_and_normalize(
    terms: tl.tuple,
    affine: tl.tensor,
    centre: tl.tensor,
    out: tl.tensor,
    out_gain: float,
    pixels: int,
    width: int,
    out_pixels: int,
    out_width: int,
    channels: int,
    applies_silu: tl.constexpr,
    rows: tl.constexpr,
    lanes: tl.constexpr,
) -> None:
    """Add the terms, apply `affine` and SiLU, subtract `centre`, and write the result to `out`.

    `out` may be a view into a larger, padded tensor.
    """
    image, run, channel = _place(channels, lanes)
    pixel = (run * rows + tl.arange(0, rows))[:, None]
    is_inside = (pixel < pixels) & (channel < channels)[None, :]
    offsets = (image * pixels + pixel) * channels + channel[None, :]
    result = _load_sum(terms, image, offsets, is_inside, channel, channels)
    if affine is not None:
        result *= _load_channels(affine + image * 2 * channels, channel, channels)
        result += _load_channels(affine + (image * 2 + 1) * channels, channel, channels)
    if applies_silu:
        result *= tl.sigmoid(result)
    if centre is not None:
        result -= _load_channels(centre + image * channels, channel, channels)
    out_pixel = image * out_pixels + (pixel + pixel // width * (out_width - width))
    tl.store(out + out_pixel * channels + channel[None, :], result * out_gain, is_inside)
