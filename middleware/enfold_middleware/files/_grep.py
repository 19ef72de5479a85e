"""A program that stands in for ripgrep: it prints the lines of its input that match, numbered.

It is a process because Python's `re` cannot be interrupted, and some patterns take for ever.
"""

import os
import re
import sys
import warnings


def main(pattern: str) -> int:
    warnings.simplefilter("error")  # as for [[:alpha:]], which would silently mean something else
    try:
        search = re.compile(pattern).search
    except (re.error, Warning, OverflowError, RecursionError) as error:
        print(error, file=sys.stderr)
        return 2
    with open(1, "wb", closefd=False) as output:
        for number, line in enumerate(sys.stdin.buffer, 1):
            if search(line[:-1].decode()):
                output.write(b"%d:%b" % (number, line))
    return 0


if __name__ == "__main__":
    sys.exit(main(os.fsencode(sys.argv[1]).decode()))
