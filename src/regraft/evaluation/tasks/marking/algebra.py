"""A program that says, for each line of JSON with two LaTeX expressions, whether Math-Verify finds them equal.

The library's own timeouts work only on a main thread, and count the clock's time, so a busy machine would change a
mark. Here the system ends the process after so much CPU time. Only the library's LaTeX grammar reads a model's text:
its reader of plain expressions goes through `eval`.
"""

import json
import logging
import signal
import sys

from math_verify import LatexExtractionConfig, parse, verify

_CPU_SECONDS = 3


def main() -> None:
    logging.disable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C does
    print("Ready", flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        given, result = (
            parse(f"\\boxed{{{text}}}", [LatexExtractionConfig(boxed_match_priority=0)], parsing_timeout=None)
            for text in json.loads(line)
        )
        print(bool(verify(result, given, timeout_seconds=None)), flush=True)


if __name__ == "__main__":
    main()
