"""Stage 3: run each answer against the master's tests, and judge it outside the process that ran it.

`examiner` decides what runs in which kernel. `judge` turns a kernel's report into a verdict, for
`grade`, Gradescope and `verify` alike. It asks `doubts` whether a pass can be believed, and `control`
is the known wrong answer that tests the kernel itself.
"""

from .examiner import Examiner, imported_modules

__all__ = ["Examiner", "imported_modules"]
