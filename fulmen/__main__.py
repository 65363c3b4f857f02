"""`python -m fulmen`."""

from fulmen.cli import main

main()
