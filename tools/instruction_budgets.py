"""Count the CUDA kernels' instructions for an element, beside what an H100 has time for.

This is a model, and needs no GPU. Of the ways through a kernel that make the most of its main
accesses, it follows the shortest, which leaves out the rare inputs. A row kernel branches around
the packs past a row's end, so there it follows the way with the most floating-point work, and
counts one turn of each main loop.
"""

import argparse
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

#: 132 multiprocessors issue 128 instructions a cycle at 1.98 GHz, while a copy moves 3.0 TB/s.
INSTRUCTIONS_PER_BYTE = 132 * 128 * 1.98e9 / 3.0e12
ITEM_SIZES = {"__nv_bfloat16": 2, "__half": 2, "float": 4}
PASSES = {
    "0": ("", 2),
    "1": (" backward", 3),
    "3": (" backward from y", 3),
    "5": ("", 3),
    "8": (" checked backward", 4),
}
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\d )?\s*([^;]*);")
ACCESS = re.compile(r"(?:LDG|STG)\.E\S*")
BRANCH = re.compile(r"BRA.* 0x([0-9a-f]+)")


class Way(NamedTuple):
    """From an instruction to the kernel's end. The greater of two is the usual one."""

    main_accesses: int = 0
    preference: int = 0
    counted: int = 0
    stored_bytes: int = 0


def access_bytes(text: str) -> int:
    if not (access := ACCESS.match(text)):
        return 0
    bits = re.search(r"\.[US]?(8|16|64|128)\b", access[0])
    return int(bits[1]) // 8 if bits else 4


def weight(text: str, is_row: bool) -> int:
    if text.startswith("CALL"):  # The slow end of a division.
        return -1000
    return 8 if is_row and re.match("F(FMA|ADD|MUL|MNMX|SEL)|SHFL", text) else -1


def main_loops(code: dict[int, tuple[str, str]], main_bytes: int) -> list[range]:
    """The innermost loop around each main access that is in one."""
    branches = ((address, BRANCH.match(text)) for address, (_, text) in code.items())
    loops = [range(int(branch[1], 16), address + 1) for address, branch in branches if branch]
    places = [address for address, (_, text) in code.items() if access_bytes(text) == main_bytes]
    around = ([loop for loop in loops if place in loop] for place in places)
    return [min(found, key=len) for found in around if found]


def usual_way(listing: str, is_row: bool, is_streamed: bool) -> tuple[Way, int]:
    """And the bytes of a main access."""
    code = {int(place, 16): (guard, text) for place, guard, text in INSTRUCTION.findall(listing)}
    main_bytes = max(access_bytes(text) for _, text in code.values())
    loops = set(main_loops(code, main_bytes)) if is_streamed else {range(len(listing))}
    ways: dict[int, Way] = {}
    for address, (guard, text) in reversed(code.items()):
        is_conditional = guard or re.match(r"BRA\S* !?U?P\d", text) or "DIV" in text
        onward = [Way()] if text.startswith("EXIT") else []
        if (branch := BRANCH.match(text)) and int(branch[1], 16) in ways:
            onward.append(ways[int(branch[1], 16)])
        if (is_conditional or not onward) and address + 16 in ways:
            onward.append(ways[address + 16])
        if onward and not text.startswith("RET"):
            rest, is_main = max(onward), access_bytes(text) == main_bytes
            ways[address] = Way(
                rest.main_accesses + is_main,
                rest.preference + weight(text, is_row),
                rest.counted + any(address in loop for loop in loops),
                rest.stored_bytes + main_bytes * (is_main and text.startswith("STG")),
            )
    return ways.get(0, Way()), main_bytes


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
        arrays = 3 if re.search("NormBackward|Gradient|Sigmoid|Weighted", op[1]) else 2
        variant = " with smoothing" if op[1] == "CrossEntropy" else " of logarithms"
        kind = variant * bool(re.search(rf"{op[1]}<[^>]*>, true", name))
        return f"{op[1]}{kind}, {row[2].lower()}", row[1], arrays
    if lrn := re.search(r"(forward|backward)_columns<(\w+), (\d), (\w+)>", name):
        label = f"LRN {lrn[1]}, size {2 * int(lrn[3]) + 1}" + ", channels last" * (lrn[4] == "true")
        return label, lrn[2], 2 if lrn[1] == "forward" else 3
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
        (way, load), size = usual_way(code, "Share" in name, "Streamed" in name), ITEM_SIZES[dtype]
        if elements := way.stored_bytes / size / (2 if arrays == 5 else 1):
            budget = arrays * size * INSTRUCTIONS_PER_BYTE
            count = way.counted / elements
            yield (
                dtype.removeprefix("__").removeprefix("nv_"),
                label,
                count,
                budget,
                int(registers[name]),
                load,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the module _cuda, or an object file of it")
    print(
        "| type | kernel | instructions | budget | registers | bytes of a load |\n|---"
        + "|---" * 5
        + "|"
    )
    for dtype, label, count, budget, registers, load in sorted(rows(parser.parse_args().binary)):
        mark = " OVER" * (count > budget)
        print(f"| {dtype} | {label} | {count:.0f}{mark} | {budget:.0f} | {registers} | {load} |")


if __name__ == "__main__":
    main()
