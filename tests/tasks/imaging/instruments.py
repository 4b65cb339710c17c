"""Small simulated scans, made without the library's operators."""

import numpy as np
import scipy.ndimage


def phantom(shape=(32, 32), seed=0):
    """Three discs in an ellipse, between 0 and 1."""
    rows, columns = np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij")
    x = 0.4 * (np.hypot(rows / 0.8, (columns - 0.05) / 0.7) < 1)
    for row, column in np.random.default_rng(seed).uniform(-0.35, 0.35, (3, 2)):
        x[np.hypot(rows - row, columns - column) < 0.25] += 0.2
    return scipy.ndimage.gaussian_filter(x, 0.6)


def coils(shape=(32, 32), count=4):
    rows, columns = np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij")
    places = 1.5 * np.exp(2j * np.pi * (np.arange(count) + 0.3) / count)
    maps = (columns + 1j * rows - places[:, None, None]) ** -2
    return maps / np.linalg.norm(maps, axis=0)


def folded(pictures, rows):
    """The pictures in a field of view that is shorter by so many rows at each end."""
    inside = pictures[..., rows:-rows, :].copy()
    inside[..., :rows, :] += pictures[..., -rows:, :]
    inside[..., -rows:, :] += pictures[..., :rows, :]
    return inside


def kspace(x, maps, deviation=0.003):
    """Every other line, and twelve in the centre."""
    pictures = np.fft.ifftshift(maps * x[..., None, :, :], (-2, -1))
    clean = np.fft.fftshift(np.fft.fft2(pictures, norm="ortho"), (-2, -1))
    noise = np.random.default_rng(1).normal(size=(*clean.shape, 2)) @ [1, 1j] / 2**0.5
    lines = np.arange(x.shape[-2]) - x.shape[-2] // 2
    return (clean + deviation * noise) * ((lines % 2 == 0) | (abs(lines) < 6))[:, None]


def sinogram(x, degrees, centre=None, deviation=0.02):
    n = len(x)
    across, along = np.meshgrid(np.arange(n) - (centre or n // 2), np.arange(-n, n), indexing="ij")
    views = []
    for angle in np.deg2rad(degrees):
        cos, sin = np.cos(angle), np.sin(angle)
        places = [n // 2 - across * sin + along * cos, n // 2 + across * cos + along * sin]
        views.append(scipy.ndimage.map_coordinates(x, places, order=1).sum(1))
    return np.array(views) + np.random.default_rng(1).normal(0, deviation, (len(degrees), n))


# The column, row and radius of each disc, as shares of the width, and its attenuation.
DISCS = [
    (-0.04, 0.02, 0.33, 0.4),
    (0.14, -0.03, 0.24, 0.2),
    (-0.15, 0.1, 0.07, 0.4),
    (0.02, -0.17, 0.05, -0.4),
    (0.12, 0.12, 0.04, 0.3),
]


def disc_means(width, discs=DISCS):
    """The discs' mean over each pixel."""
    fine = (np.arange(5 * width) - 2) / 5 - width // 2
    x = sum(v * (np.hypot(fine / width - a, fine[:, None] / width - b) < r) for a, b, r, v in discs)
    return x.reshape(width, 5, width, 5).mean((1, 3))


def disc_shadows(width, degrees, source_distance=1e9, discs=DISCS):
    """The mean over each detector of the exact chords that its rays cut from the discs."""
    along = np.exp(-1j * np.deg2rad(degrees))[
        :, None
    ]  # The detector's direction, as column + i row.
    source = 1j * source_distance * along
    rays = along * ((np.arange(5 * width) - 2) / 5 - width // 2) - source
    views = 0
    for a, b, r, v in discs:
        miss = ((width * (a + 1j * b) - source) * abs(rays) / rays).imag
        views += 2 * v * np.sqrt(((width * r) ** 2 - miss**2).clip(0))
    return views.reshape(len(degrees), width, 5).mean(2)


def psnr(estimate, x):
    assert estimate.shape == x.shape
    return -10 * np.log10(np.mean(abs(estimate - x) ** 2))
