"""The error that the course raises for a problem its user can fix."""


class WillItFitError(Exception):
    """Names a cause and the way out. The command line prints it as one line, with no traceback."""


class SkippedValuesWarning(UserWarning):
    """A program read a value that the virtual GPU did not compute."""
