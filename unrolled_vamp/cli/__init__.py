"""The command line. Commands import torch only when they run, so help answers at once."""
