"""`python -m kvplugins`, which is the `kvplugins` command."""

from kvplugins_cli import main

main()
