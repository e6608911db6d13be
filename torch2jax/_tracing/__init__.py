"""From a call's pytrees to its program."""
