"""Operators with a fast transform: scrambled, Fourier, masks, blocks and bases."""

from unrolled_vamp.operators.transforms import patterns as patterns
