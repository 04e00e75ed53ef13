"""Reads a compiled program's text, to say which argument a large temporary is a copy of."""

import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"(?:ENTRY )?%?([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
_NAME = re.compile(r"%([\w.-]+)")
_SAME_MEMORY = re.compile(
    "parameter|get-tuple-element|tuple|bitcast|reshape|while|conditional|call|fusion|custom-call"
    "|opt-barrier|scatter|dynamic-update-slice"
)


class _Instruction(NamedTuple):
    computation: str
    num_elements: int
    opcode: str
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return _NAME.findall(self.arguments)


def copied_arguments(text: str, min_elements: int) -> dict[str, str]:
    """The arguments from which new arrays this large are made, and an operation that does it."""
    program = _Program(text, min_elements)
    copies: dict[str, str] = {}
    for name, instruction in program.instructions.items():
        if instruction.num_elements >= min_elements and not _SAME_MEMORY.fullmatch(
            instruction.opcode
        ):
            copies.setdefault(program.origin(name), instruction.opcode)
    return {argument: opcode for argument, opcode in copies.items() if argument}


class _Program:
    def __init__(self, text: str, min_elements: int) -> None:
        self.min_elements = min_elements
        self.instructions: dict[str, _Instruction] = {}
        self.callers: dict[str, tuple[_Instruction, int]] = {}
        computation = ""
        for line in text.splitlines():
            if match := _COMPUTATION.match(line):
                computation = match[1]
            elif match := _INSTRUCTION.match(line):
                shapes = re.findall(r"\[([\d,]+)\]", match[2])
                size = max((math.prod(map(int, s.split(","))) for s in shapes), default=1)
                instruction = _Instruction(computation, size, match[3], match[4], match[5])
                self.instructions[match[1]] = instruction
                for branch, callee in enumerate(_NAME.findall(instruction.attributes)):
                    self.callers[callee] = instruction, branch

    def origin(self, name: str) -> str:
        """Follow large operands back to an argument of the program. Gives "" if the trail ends."""
        elements: list[int] = []
        while instruction := self.instructions.get(name):
            operands = instruction.operands
            if instruction.opcode == "parameter":
                if instruction.computation not in self.callers:
                    label = re.search(r'op_name="(.*?)"', instruction.attributes)
                    return label[1].replace("\\", "") if label else name
                caller, branch = self.callers[instruction.computation]
                number = branch + 1 if caller.opcode == "conditional" else instruction.arguments
                operands = caller.operands[int(number) :][:1]
            elif instruction.opcode == "get-tuple-element":
                elements += map(int, re.findall(r"\bindex=(\d+)", instruction.attributes)[:1])
            elif instruction.opcode == "tuple" and elements:
                operands = operands[elements.pop() :][:1]
            name = next(filter(self._is_large, operands), "")
        return ""

    def _is_large(self, name: str) -> bool:
        return name in self.instructions and (
            self.instructions[name].num_elements >= self.min_elements
        )
