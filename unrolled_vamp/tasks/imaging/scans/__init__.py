"""From an instrument's arrays, as users hold them, to pictures and their error maps."""
