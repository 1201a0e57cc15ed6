"""From the text of a module with one kernel to its parameters and instructions."""

import itertools
import re
from collections import ChainMap
from typing import NamedTuple

TOKEN = re.compile(r"\s*(?:([{}])|([\w$]+):(?!:)|([^;]+);)")
STATEMENT = re.compile(r"(?:@(!?[%\w$]+)\s+)?(\S+)\s*(.*)", re.DOTALL)
OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")
NAME = re.compile(r"(?<![\w$%.])[%$a-zA-Z_][\w$.]*")


class Unsupported(NotImplementedError):
    """PTX that the interpreter does not know."""


class Instruction(NamedTuple):
    line: int
    text: str
    guard: str | None
    opcode: str
    operands: list[str]

    def __str__(self):
        return f"line {self.line} `{self.text}`"


class Kernel:
    """Registers and labels are renamed, so that those of different scopes differ."""

    def __init__(self, text):
        text = re.sub(r"//.*", "", text)
        entries = list(re.finditer(r"\.entry\s+[\w$]+\s*\(([^)]*)\)([^{]*)", text))
        if len(entries) != 1:
            raise Unsupported(f"a module with {len(entries)} kernels")
        (entry,) = entries
        self.params = dict(map(parameter, filter(str.strip, entry[1].split(","))))
        required = re.search(r"\.reqntid\s+(\d+)", entry[2])
        self.threads = required and int(required[1])
        self.shared = re.findall(r"\.extern\s+\.shared\s.*?([\w$]+)\[\]", text)
        target = re.search(r"\.target\s+sm_(\d+)", text)
        self.overlaps = "griddepcontrol" in text or bool(target and int(target[1]) >= 90)
        """Whether it may start before the previous kernel ends."""
        self.registers, self.labels, self.instructions = {}, {}, []
        self.read_body(text, entry.end())

    def read_body(self, text, at):
        scope, found, line = ChainMap(), [], 1 + text.count("\n", 0, at)
        serial = itertools.count()
        while token := TOKEN.match(text, at):
            brace, label, statement = token.groups()
            line, at = line + token[0].count("\n"), token.end()
            if brace:
                scope = scope.new_child() if brace == "{" else scope.parents
            elif label:
                scope[label] = f"$label{next(serial)}"
                self.labels[scope[label]] = len(found)
            elif declared := re.fullmatch(r"\.reg\s+\.(\w+)\s+(.*)", statement, re.DOTALL):
                for name in declared_names(declared[2]):
                    scope[name] = f"%v{next(serial)}"
                    self.registers[scope[name]] = declared[1]
            elif not statement.startswith(".pragma"):
                found.append((line, " ".join(statement.split()), scope))
        self.instructions = [instruction(*x) for x in found]
        self.instructions.append(Instruction(line, "}", None, "ret", []))


def parameter(text):
    if match := re.fullmatch(r"\s*\.param\s+\.align\s+(?:64|128)\s+\.b8\s+(\S+)\[128\]\s*", text):
        return match[1], "map"
    if not (match := re.fullmatch(r"\s*\.param\s+\.([busf]\d+)\s+(?:\..*\s)?([\w$]+)\s*", text)):
        raise Unsupported(f"the parameter `{text.strip()}`")
    return match[2], match[1]


def declared_names(text):
    for name, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", text):
        yield from (f"{name}{i}" for i in range(int(count))) if count else [name]


def instruction(line, text, scope):
    def renamed(part):
        return NAME.sub(lambda name: scope.get(name[0], name[0]), part)

    guard, opcode, operands = STATEMENT.fullmatch(text).groups()
    operands = [x.replace(" ", "") for x in OPERAND.findall(renamed(operands))]
    return Instruction(line, text, guard and renamed(guard), opcode, operands)


def elements(operand):
    """Of a vector `{a,b}`, a pair `a|b`, or a scalar."""
    return re.split(r"[,|]", operand.strip("{}"))
