"""Runs each source given on stdin in a fork of its own, in which CUDA has not started.

What a tool reads at a process's first matrix product cannot be seen in a process that tests share.
"""

import gc
import json
import os
import sys
import traceback

import willitfit

willitfit.setup("t4", gpus=2, quiet=True)

import IPython  # noqa: E402, F401
import torch._dynamo  # noqa: E402, F401  (the first optimizer would import it in every fork)

gc.freeze()  # or every collection in every fork would walk all of PyTorch
for name, source in json.load(sys.stdin).items():
    print(f"\n## {name}", flush=True)
    if os.fork():
        os.wait()
        continue
    try:
        exec(source, {"__name__": "__main__"})
    except Exception:
        traceback.print_exc(file=sys.stdout)
    finally:
        sys.stdout.flush()
        os._exit(0)
