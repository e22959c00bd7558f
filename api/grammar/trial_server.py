"""The process in which grammars are tried. It is run as a script, and imports nothing of kapitsad, so as to stay small.

It indexes the vocabulary once, then forks for each connection that the daemon hands it. The fork tries one grammar and
ends: by itself, when its time or its memory runs out, or when the daemon hangs up.
"""

import os
import random
import resource
import signal
import socket
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import gbnf_to_lark

_WATCH_INTERVAL_S = 0.002
_MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


class _Spellings:
    """What llguidance asks of a tokenizer. Any tokens that spell a text will do for a trial."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], control_ids: list[int], stop_tokens: list[int]) -> None:
        self.tokens, self.special_token_ids, self.eos_token_id = tokens, control_ids, stop_tokens[0]
        self.index: LLTokenizer | None = None
        self.index = LLTokenizer(TokenizerWrapper(self), eos_token=stop_tokens)
        self.tokens.clear()  # the index has its own copy

    def __call__(self, text: bytes) -> list[int]:
        return self.index.greedy_tokenize(text.decode()) if self.index else []


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_UNIT_BYTES


def _any_token(mask: bytes, rng: random.Random) -> int:
    """The first allowed token from a random place onwards, or else the last one."""
    bits = int.from_bytes(mask, "little")
    start = rng.randrange(bits.bit_length())
    later = bits >> start
    return start + (later & -later).bit_length() - 1


def _walk(matcher: LLMatcher, steps: int, stop_tokens: list[int]) -> str:
    """Write random replies, since some grammars fail only on the way. Gives the error, if there is one."""
    rng, written = random.Random(0), 0
    for _ in range(steps):
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            break
        if (token := _any_token(mask, rng)) in stop_tokens:
            matcher.rollback(written)
            written = 0
        else:
            # Speculation takes tokens back, which some of Lark's options rule out.
            matcher.consume_token(token)
            matcher.rollback(1)
            matcher.consume_token(token)
            written += 1
    return matcher.get_error()


def _work(index: LLTokenizer, task: dict[str, Any], answer: dict[str, Any]) -> None:
    try:
        if "gbnf" in task:
            answer.update(lark=gbnf_to_lark(task["gbnf"]), error="")
            return
        matcher = LLMatcher(index, task["grammar"], log_level=0, limits=LLParserLimits(**task["limits"]))
        answer["error"] = _walk(matcher, task["steps"], index.eos_tokens)
        _copies = [matcher.deep_copy() for _ in range(task["choices"] - 1)]  # made for the memory that they take
    except Exception as error:  # the converter raises plain exceptions
        answer["error"] = str(error) or type(error).__name__


def _try(index: LLTokenizer, daemon: Connection) -> None:
    task = daemon.recv()
    # The timer's default action ends the process even while native code holds the interpreter's lock. It counts
    # processor time, so that a busy machine does not condemn a sound grammar.
    signal.setitimer(signal.ITIMER_PROF, task["max_s"])
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    before_bytes = _peak_bytes()
    answer: dict[str, Any] = {}
    working = threading.Thread(target=_work, args=(index, task, answer), daemon=True)
    working.start()
    # macOS does not enforce a limit on a process's memory, so it is watched.
    while working.is_alive() and _peak_bytes() - before_bytes <= task["max_bytes"]:
        if daemon.poll():
            return
        working.join(_WATCH_INTERVAL_S)
    daemon.send({"error": "", **answer, "bytes": _peak_bytes() - before_bytes})


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the system reaps the forks
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    control = socket.socket(fileno=int(sys.argv[1]))
    with Connection(os.dup(control.fileno())) as daemon:
        index = _Spellings(*daemon.recv()).index
        daemon.send("ready")
    assert index is not None
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        control.send(b"r")
        if os.fork() == 0:
            try:
                control.close()
                _try(index, Connection(descriptors[0]))
            finally:
                os._exit(0)
        os.close(descriptors[0])


if __name__ == "__main__":
    main()
