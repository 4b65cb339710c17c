"""The command line.

The modules in ``commands``, ``options`` and ``console`` import torch only inside their functions,
so that the help appears at once. The other modules are imported when a command runs.
"""
