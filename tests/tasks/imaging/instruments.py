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


def psnr(estimate, x):
    assert estimate.shape == x.shape
    return -10 * np.log10(np.mean(abs(estimate - x) ** 2))
