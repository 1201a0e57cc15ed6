"""Once imported, this lists each file or folder that Python code creates or changes."""

import os
import sys

written: list[str] = []


def _watch(event, args):
    opened = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
    if (opened and isinstance(args[0], str | bytes | os.PathLike)) or event == "os.mkdir":
        written.append(os.fsdecode(args[0]))


sys.addaudithook(_watch)
