"""One run of training: its loop, its files, its devices and what it shows."""
