"""Serves `willitfit` commands, each in a fork, so that the tests import torch once.

A request is a line of JSON with a folder and the arguments. The answer is the exit status.
"""

import gc
import importlib
import json
import os
import signal
import sys
import traceback

import willitfit
from willitfit.cli import main

willitfit.setup("t4", quiet=True)
for module in (
    "torch",
    "torch._dynamo",
    "torchvision",
    "willitfit.tools.timeline.timeline",
    "willitfit.display.areas",
):
    importlib.import_module(module)
gc.freeze()

for request in sys.stdin:
    folder, arguments = json.loads(request)
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        continue
    status = 99
    try:
        signal.alarm(300)
        os.chdir(folder)
        for descriptor, name in ((1, "stdout"), (2, "stderr")):
            os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
        status = main(arguments)
        sys.stdout.flush()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)
