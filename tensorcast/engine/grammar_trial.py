"""A script that compiles the grammar on its standard input, and prints it as Lark.

llguidance recurses along chains of rules or references, so a long chain overflows the stack and ends the process. Some
grammars also take it minutes, and a thread cannot be stopped. So a long grammar is first tried in a process of its own.
The script imports nothing but llguidance, to start quickly.
"""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

STACK_BYTES = 2**21  # a quarter of the usual, so that a grammar which passes has room to spare
NOT_GBNF = 3  # the exit status with which it prints the converter's error instead


def _compile(lark: str) -> None:
    """Do the work of compiling. Errors are left to the real compilation, which knows the model's tokens."""
    grammar = llguidance.LLMatcher.grammar_from_lark(lark)
    llguidance.LLMatcher.validate_grammar(grammar)
    llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()


def main() -> int:
    try:
        lark = any_to_lark(sys.stdin.buffer.read().decode())
    except Exception as error:  # the converter raises nothing narrower
        sys.stdout.buffer.write(str(error).encode())
        return NOT_GBNF
    threading.stack_size(STACK_BYTES)
    ThreadPoolExecutor(1).submit(_compile, lark).result()
    sys.stdout.buffer.write(lark.encode())
    return 0


if __name__ == "__main__":
    sys.exit(main())
