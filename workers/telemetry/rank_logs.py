"""Turns a rank's standard output and error into log rows."""

import asyncio
import codecs
import json
import os
import time
from collections import deque

from fleet.model import limits
from workers.attempt.context import AttemptContext
from workers.node.secrets import Redactor
from workers.telemetry.log_limit import DroppedOutput, RateLimit

_PARTIAL_EVERY_S = 0.25
_READ_PAUSE_S = 0.004
"""The pause between reads of a busy pipe, which saves the worker's CPU and gives other ranks their turn."""


class LineSplitter:
    """Splits bytes into lines as a terminal would leave them: a carriage return starts the line again."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._unfinished = ""

    @property
    def partial(self) -> str:
        return _shown(self._unfinished)

    def feed(self, data: bytes, *, final: bool = False) -> list[str]:
        text: str = self._redactor.fields(self._unfinished + self._decoder.decode(data, final))
        *whole, rest = text.split("\n")
        lines = [_shown(line) for line in whole]
        rest = _shown(rest) + ("\r" if rest.endswith("\r") else "")
        held = min(len(rest), self._redactor.longest)  # These characters could be the start of a secret.
        keep = 0 if final else (len(rest) - held) % limits.LOG_LINE_CHARS + held
        overflow, self._unfinished = rest[: len(rest) - keep].rstrip("\r"), rest[len(rest) - keep :]
        if overflow:
            lines.append(overflow)
        step = limits.LOG_LINE_CHARS
        return [line[start : start + step] for line in lines for start in range(0, len(line) or 1, step)]


def _shown(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2]


class LogPipe:
    """One of a rank's two pipes."""

    def __init__(self, ctx: AttemptContext, rank: int, stream: str) -> None:
        self._ctx = ctx
        self._header = {"attempt": ctx.number, "rank": None if ctx.is_driver else rank, "stream": stream}
        self._descriptor, self.write_end = os.pipe()
        os.set_blocking(self._descriptor, False)
        self._lines = LineSplitter(ctx.redactor)
        self._partial_timer: asyncio.TimerHandle | None = None
        self._dropped = 0
        self._limit = RateLimit(ctx.node.settings.log_bytes_per_s, len(ctx.plan.attempt.ranks))
        self._gap: DroppedOutput | None = None
        self._flooded = False
        self._open = True
        self.tail: deque[str] = deque(maxlen=200)
        self.reads = 0
        self.held = False
        self._listen()

    def close(self) -> None:
        """Read what the pipe holds now, without waiting for its end, which a surviving descendant could delay."""
        for _ in range(32):
            if not self._take():
                break
        self._close_gap()
        self._emit(self._lines.feed(b"", final=True), force=True)
        if self._partial_timer:
            self._partial_timer.cancel()
        self._open = False
        self._ctx.node.loop.remove_reader(self._descriptor)
        os.close(self._descriptor)

    def write(self, **fields: object) -> None:
        ctx, row = self._ctx, {"time": time.time(), **self._header, **self._ctx.redactor.fields(fields)}
        ctx.node.writer.row("log", *ctx.ids, json.dumps(row).encode())
        if ctx.spec.trial and "partial" not in row:
            row["trial"] = ctx.spec.trial.id.rpartition("-")[2]
            ctx.node.writer.row("log", ctx.spec.trial.sweep, ctx.token, json.dumps(row).encode())

    def _listen(self) -> None:
        self.held = False
        if self._open:
            self._ctx.node.loop.add_reader(self._descriptor, self._readable)

    def _readable(self) -> None:
        writer = self._ctx.node.writer
        if writer.full and writer.online:
            self.held = True
            self._ctx.node.loop.remove_reader(self._descriptor)
            writer.when_room(self._listen)
            return
        with self._ctx.guard():
            if self._take():
                self._schedule_partial()
                if self._limit.is_depleted:
                    self._ctx.node.loop.remove_reader(self._descriptor)
                    self._ctx.node.loop.call_later(_READ_PAUSE_S, self._listen)

    def _schedule_partial(self) -> None:
        if (self._lines.partial or self._gap) and self._partial_timer is None:
            self._partial_timer = self._ctx.node.loop.call_later(_PARTIAL_EVERY_S, self._show_partial)

    def _take(self) -> bool:
        try:
            data = os.read(self._descriptor, 1 << 16)
        except BlockingIOError:
            return False
        if not data:
            self._ctx.node.loop.remove_reader(self._descriptor)
            return False
        self.reads += 1
        if self._gap is None and self._limit.admits(data):
            self._emit(self._lines.feed(data))
        else:
            self._gap = self._gap or self._open_gap()
            self._gap.add(data)
        return True

    def _open_gap(self) -> DroppedOutput:
        self._lines = LineSplitter(self._ctx.redactor)  # The incomplete line is dropped too.
        if not self._flooded:
            self._flooded = True
            who = "the driver" if self._ctx.is_driver else f"rank {self._header['rank']}"
            self._ctx.warn(
                f"{who} writes more than {limits.size(self._limit.rate)} a second to {self._header['stream']} "
                "(FLEET_LOG_MIB_PER_S), so lines are being dropped; the log shows where"
            )
        return DroppedOutput()

    def _close_gap(self) -> None:
        if self._gap:
            (lost, kept), self._gap = self._gap.close(), None
            self._limit.spend(kept)
            self._emit([f"[fleet dropped {lost} lines here]", *self._lines.feed(kept)])

    def _emit(self, lines: list[str], *, force: bool = False) -> None:
        writer = self._ctx.node.writer
        self.tail.extend(line[:2000] for line in lines[-200:])
        if writer.full and not writer.online and not force:
            self._dropped += len(lines)  # Dropping lines is better than blocking training.
            return
        if self._dropped:
            self._ctx.note(f"{self._dropped} lines were dropped: Redis was away and the spool was full", warning=True)
            self._dropped = 0
        if lines:
            self.write(lines=lines)

    def _show_partial(self) -> None:
        """Show followers an unfinished line, such as a progress bar. It enters the log when it ends."""
        self._partial_timer = None
        if self._gap and self._gap.can_close and self._limit.admits(b""):
            self._close_gap()
        if self._gap:
            self._schedule_partial()
        elif self._lines.partial and not self._ctx.node.writer.full:
            self.write(lines=[], partial=self._lines.partial[-500:])
