"""`python -m regraft` and `torchrun -m regraft`."""

from regraft.cli.app import main

main()
