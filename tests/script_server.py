"""Forks a process for each script, so that jax and torch are imported once and not for each.

It reads one request a line, and answers with the child's id and then its exit code. A child has
started neither library's threads, has not imported the bridge, and leaves by Python's usual exit,
which `multiprocessing`'s fork server would skip.
"""

import json
import os
import sys

import jax.numpy  # noqa: F401
import torch  # noqa: F401


def serve():
    """Returns, with the script to run, only in a child."""
    for line in sys.stdin:
        code, args, stdout, stderr = json.loads(line)
        child = os.fork()
        if child == 0:
            for descriptor, path in enumerate([os.devnull, stdout, stderr]):
                os.dup2(os.open(path, os.O_RDWR), descriptor)
            sys.argv[1:] = args
            return code
        print(child, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)
