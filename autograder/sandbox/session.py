"""The grader's end of one kernel: send a step, wait for its reply, and hold it to the limits."""

import contextlib
import json
import os
import secrets
import select
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from willitfit.units import MiB, format_bytes

from . import usage
from .limits import Limits, Stopped

_LOOK_EVERY_SECONDS = 0.05
_WALL_FACTOR = 30  # a step that gets under a thirtieth of a core is the machine's fault
_VIRTUAL_FACTOR = 5  # times the limit, for a step that spends most of its time in the virtual GPU
_KEPT_OUTPUT_BYTES = 8000
_REPLY_BYTES = 4 * MiB
_MOST_ALARMS = 100


@dataclass
class Session:
    pid: int  # also its process group
    channel: socket.socket
    output: socket.socket
    scratch: str
    limits: Limits
    release: Callable[[], int]  # collects the killed kernel and returns its exit code
    printed: bytes = b""  # the start of the last step's output
    seconds: float = 0.0  # what the last step was charged
    alarms: list[dict[str, Any]] = field(default_factory=list)  # from the kernel's `Watch`
    _cpu_seconds: float = 0.0
    _virtual_seconds: float = 0.0  # of the last step
    _exit_code: int | None = None

    @property
    def is_alive(self) -> bool:
        return self._exit_code is None

    def ask(self, step: str, seconds: float, **arguments: Any) -> dict[str, Any]:
        token = secrets.token_hex(16)
        unsent = json.dumps({"step": step, "token": token, **arguments}).encode() + b"\n"
        self.printed, self.seconds, self._virtual_seconds = b"", 0.0, 0.0
        received, printed_bytes, oom_kills = b"", 0, usage.oom_kills()
        started = looked = time.monotonic()
        sources = [self.channel, self.output]
        while True:
            ready, writable, _ = select.select(
                sources, [self.channel] if unsent else [], [], _LOOK_EVERY_SECONDS
            )
            if self.output in ready:
                printed_bytes += (count := self._read_output())
                if not count:
                    sources.remove(self.output)
            try:
                if writable:
                    unsent = unsent[self.channel.send(unsent, socket.MSG_DONTWAIT) :]
                if self.channel in ready:
                    received += (chunk := self.channel.recv(MiB))
                    if not chunk:
                        raise ConnectionError
            except ConnectionError:
                raise self._crash(oom_kills) from None
            if printed_bytes > self.limits.output_bytes or len(received) > _REPLY_BYTES:
                raise self._stop("limit", f"printed more than {format_bytes(self.limits.output_bytes)}")
            *lines, received = received.split(b"\n")
            for line in lines:
                if (reply := self._take(line, token)) is not None:
                    self._read_last_output()
                    return reply
            if (now := time.monotonic()) - looked >= _LOOK_EVERY_SECONDS:
                self._look(seconds, min(now - looked, 1.0))
                looked = now
                if now - started > _WALL_FACTOR * seconds:
                    raise self._stop("machine", "could not finish because this machine was too busy")

    def _take(self, line: bytes, token: str) -> dict[str, Any] | None:
        """The reply, or None for one of the messages that may come before it."""
        with contextlib.suppress(ValueError, RecursionError):
            match json.loads(line):
                case {"token": found} as reply if found == token:
                    return reply
                case {"alarm": {"what": str(), "file": str(), "line": int(), "code": str()} as alarm}:
                    self.alarms[_MOST_ALARMS:] = []
                    self.alarms.append(alarm)
                    return None
                case {"virtual_seconds": float(seconds)}:
                    self._virtual_seconds += seconds
                    return None
        raise self._stop("crash", "wrote to the grader's own channel")

    def _read_output(self) -> int:
        chunk = self.output.recv(MiB)
        self.printed += chunk[: _KEPT_OUTPUT_BYTES - len(self.printed)]
        return len(chunk)

    def _read_last_output(self) -> None:
        """The kernel may have printed between our look at its output and its last message."""
        if select.select([self.output], [], [], 0)[0]:
            self._read_output()

    def _look(self, seconds: float, elapsed: float) -> None:
        used, limits = usage.of_group(self.pid), self.limits
        computed = max(0.0, used.cpu_seconds - self._cpu_seconds)
        self.seconds += computed if used.busy else max(computed, elapsed)
        self._cpu_seconds = used.cpu_seconds
        if len(used.pids) > limits.processes or used.threads > limits.threads:
            raise self._stop(
                "limit", f"started more than {limits.processes} processes or {limits.threads} threads"
            )
        if used.ram_bytes > limits.ram_bytes:
            raise self._stop("limit", f"used more than {format_bytes(limits.ram_bytes)} of host RAM")
        if usage.disk_bytes(self.scratch, used.pids) > limits.disk_bytes:
            raise self._stop("limit", f"wrote more than {format_bytes(limits.disk_bytes)}, or too many files")
        if self._virtual_seconds >= self.seconds / 2:
            if self.seconds > _VIRTUAL_FACTOR * seconds:
                spent = f"ran for more than {_VIRTUAL_FACTOR * seconds:.0f} s"
                raise self._stop(
                    "slow", f"{spent}, mostly in the virtual GPU, and a real one may be fast enough"
                )
        elif self.seconds - self._virtual_seconds > seconds:
            raise self._stop("time", f"ran for more than {seconds:.0f} s")

    def _crash(self, oom_kills: int) -> Stopped:
        self._read_last_output()
        code = self.close()
        if code == -signal.SIGKILL and usage.oom_kills() > oom_kills:
            return Stopped("machine", "was ended because this machine ran out of RAM (try fewer --jobs)")
        how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        return Stopped("crash", f"ended the Python process ({how})")

    def _stop(self, kind: str, cause: str) -> Stopped:
        self.close()
        return Stopped(kind, cause)

    def close(self) -> int:
        """End the kernel and all that it started, and return its exit code."""
        if self._exit_code is None:
            self._exit_code = -signal.SIGKILL
            for kill in (os.kill, os.killpg):
                with contextlib.suppress(ProcessLookupError):
                    kill(self.pid, signal.SIGKILL)
            select.select([self.channel], [], [], 1)  # wait here, not in the parent that others need
            self.channel.close()
            self.output.close()
            self._exit_code = self.release()
        return self._exit_code
