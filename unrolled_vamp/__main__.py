"""``python -m unrolled_vamp`` is the ``unrolled-vamp`` program."""

from unrolled_vamp.cli.app import main

if __name__ == "__main__":
    main()
