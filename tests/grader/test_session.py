"""The grader's end of a kernel, with the test in the kernel's place."""

import json
import os
import socket

from willitfit_grader.sandbox.session import Limits, Session


def test_what_is_printed_just_before_the_reply_belongs_to_that_step():
    ours, kernel = socket.socketpair()
    output, kernel_output = socket.socketpair()

    class Channel(socket.socket):
        def recv(self, size):  # the step ends after the grader has found that nothing was printed
            token = json.loads(kernel.recv(size))["token"]
            kernel_output.sendall(b"done\n")
            kernel.sendall(json.dumps({"token": token}).encode() + b"\n")
            return super().recv(size)

        def send(self, *arguments):
            kernel.sendall(b'{"virtual_seconds": 0.1}\n')
            return super().send(*arguments)

    with Channel(fileno=ours.detach()) as channel, kernel, output, kernel_output:
        session = Session(os.getpid(), channel, output, "", Limits(), release=int)
        session._look = lambda *_: None  # there is no kernel to hold to the limits
        session.ask("run", 10)
    assert session.printed == b"done\n"
