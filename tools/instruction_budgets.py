"""Count the CUDA kernels' instructions for an element, beside what an H100 has time for.

This is a model, and needs no GPU. It follows the shortest way through a kernel that makes the most
wide accesses, and takes each loop once, so it overstates a kernel that loops.
"""

import argparse
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

#: 132 multiprocessors issue 128 instructions a cycle at 1.98 GHz, while a copy moves 3.0 TB/s.
INSTRUCTIONS_PER_BYTE = 132 * 128 * 1.98e9 / 3.0e12
ITEM_SIZES = {"__nv_bfloat16": 2, "__half": 2, "float": 4}
PASSES = {"0": ("", 2), "1": (" backward", 3), "3": (" backward from y", 3), "5": ("", 3)}
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\d )?\s*([^;]*);")
ACCESS = re.compile(r"(LDG|STG)\.E\S*")


@dataclass(frozen=True, order=True)
class Way:
    """From an instruction to the kernel's end. The greater of two is the usual one."""

    wide_accesses: int = 0
    minus_instructions: int = 0
    stored_bytes: int = 0
    widest_load: int = 0

    def after(self, text: str) -> "Way":
        access = ACCESS.match(text)
        bits = re.search(r"\.[US]?(8|16|64|128)\b", access[0]) if access else None
        size = int(bits[1]) // 8 if bits else 4 * bool(access)
        return Way(
            self.wide_accesses + (size == 16),
            self.minus_instructions - 1,
            self.stored_bytes + size * (size == 16 and text.startswith("STG")),
            max(self.widest_load, size * text.startswith("LDG")),
        )


def usual_way(code: str) -> Way:
    ways: dict[int, Way] = {}
    for place, predicate, text in reversed(INSTRUCTION.findall(code)):
        address = int(place, 16)
        is_conditional = predicate or re.match(r"BRA\S* !?U?P\d", text) or "DIV" in text
        target = re.match(r"BRA.* 0x([0-9a-f]+)", text)
        onward = [Way()] if text.startswith("EXIT") else []
        if target and int(target[1], 16) in ways:
            onward.append(ways[int(target[1], 16)])
        if (is_conditional or not onward) and address + 16 in ways:
            onward.append(ways[address + 16])
        if onward and not text.startswith("RET"):
            ways[address] = max(onward).after(text)
    return ways.get(0, Way())


def described(name: str) -> tuple[str, str, int] | None:
    """A main kernel's label, its type, and how many arrays it moves."""
    op = re.search(r"scalar::(\w+)<", name)
    if dense := re.search(r"dense_pass<.*Pass\)(\d), (\d), (\w+), ", name):
        suffix, arrays = PASSES[dense[1]]
        names = re.findall(r"scalar::(?!Lanes)(\w+)", name.partition("Pass)")[0])
        return " ".join(dict.fromkeys(names)) + suffix, dense[3], arrays
    if op and (partials := re.search(r"run_partials<.*, (\w+), [48]>", name)):
        names = re.findall(r"scalar::(?!Lanes)(\w+)", name)
        return " ".join(dict.fromkeys(names)) + " backward", partials[1], 5
    if op and (row := re.search(r"PackedRow<(\w+), \w+>, nonlin::cuda::(\w+)Share", name)):
        arrays = 3 if re.search("NormBackward|Gradient|Dense|Sigmoid", op[1]) else 2
        kind = " (log)" * bool(re.search(r"Gradient<[^>]*>, true", name))
        return f"{op[1]}{kind}, {row[2].lower()}", row[1], arrays
    if lrn := re.search(r"(forward|backward)_columns<(\w+), ([^>]*)>", name):
        return f"LRN {lrn[1]} ({lrn[3]})", lrn[2], 2 if lrn[1] == "forward" else 3
    return None


def rows(binary: Path) -> Iterator[tuple[str, str, float, float, int, int]]:
    def dump(option: str) -> str:
        text = subprocess.check_output(["cuobjdump", option, binary], text=True)
        return subprocess.check_output(["c++filt", "--no-recurse-limit"], input=text, text=True)

    registers = dict(re.findall(r"Function (.*):\s+REG:(\d+)", dump("-res-usage")))
    for kernel in dump("-sass").split("Function : ")[1:]:
        name, _, code = kernel.partition("\n")
        description = described(name)
        if not description or description[1] not in ITEM_SIZES:
            continue
        label, dtype, arrays = description
        way, size = usual_way(code), ITEM_SIZES[dtype]
        if elements := way.stored_bytes / size / (2 if arrays == 5 else 1):
            budget = arrays * size * INSTRUCTIONS_PER_BYTE
            count = -way.minus_instructions / elements
            yield dtype.strip("_"), label, count, budget, int(registers[name]), way.widest_load


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the module _cuda, or an object file of it")
    print("| type | kernel | instructions | budget | registers | bytes of a load |\n|---" + "|---" * 5 + "|")
    for dtype, label, count, budget, registers, load in sorted(rows(parser.parse_args().binary)):
        mark = " OVER" * (count > budget)
        print(f"| {dtype} | {label} | {count:.0f}{mark} | {budget:.0f} | {registers} | {load} |")


if __name__ == "__main__":
    main()
