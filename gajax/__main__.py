"""`python -m gajax`."""

from gajax.cli import command

command()
