"""Lets go of old exceptions, whose frames hold every tensor that was alive when they were raised."""

import sys


def release_exceptions() -> None:
    """Drop the last traceback wherever Python and IPython keep it. `%debug` has nothing to show after."""
    for name in ("last_exc", "last_type", "last_value", "last_traceback"):
        if hasattr(sys, name):
            delattr(sys, name)
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is not None:
        shell.InteractiveTB.tb = None
        if shell.last_execution_result is not None:
            shell.last_execution_result.error_in_exec = None
