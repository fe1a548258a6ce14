"""Rewrites unoptimised LLVM IR so that the runtime sees every access outside a thread's own memory."""

import itertools
import re

_POINTER = r"ptr addrspace\((?P<space>\d)\) (?P<address>.+?), align (?P<align>\d+)(?P<rest>.*)$"
_ACCESS = re.compile(
    rf"^  (?P<head>(?:%\S+ = load|(?P<store>store)) (?P<type><[^>]+>|\w+)(?: .*?)?, ){_POINTER}", re.MULTILINE
)
_TRAP = re.compile(r"call void @llvm\.ubsantrap\(.*")
_SHARED = re.compile(
    r"^(?P<head>(?P<name>@\S+) = .*addrspace\(3\) global (?P<type>.+) "
    r"(?:undef|poison|zeroinitializer|[\d.e+]+))"
    r"(?P<middle>(?:, comdat)?), align \d+",
    re.MULTILINE,
)
# Twice the most that a kernel may have, so an overrun of one variable cannot reach the next.
_SHARED_SPACING = 1 << 16


def instrument(ir):
    lines = dict(re.findall(r"^(!\d+) = (?:distinct )?!DILocation\(line: (\d+)", ir, re.MULTILINE))
    numbers = itertools.count()

    def line_of(instruction):
        location = re.search(r"!dbg (!\d+)", instruction)
        return lines[location[1]] if location else 0

    def checked(access):
        host = f"%host{next(numbers)}"
        return (
            f"  {host} = call ptr @emulated_access(ptr {access['address']}, {_size(access['type'])}, "
            f"i64 {access['align']}, i32 {access['space']}, i32 {int(bool(access['store']))}, "
            f"i32 {line_of(access['rest'])})\n  {access['head']}ptr {host}, align 1"
        )

    shared = [f"{{ptr, i64}} {{ptr {v['name']}, {_size(v['type'])}}}" for v in _SHARED.finditer(ir)]
    shared.append("{ptr, i64} zeroinitializer")
    ir = _SHARED.sub(rf"\g<head>\g<middle>, align {_SHARED_SPACING}", ir)
    ir = _ACCESS.sub(checked, ir)
    ir = _TRAP.sub(lambda trap: f"call void @emulated_trap(i32 {line_of(trap[0])})", ir)
    # Unrolling multiplies the checks, and with them the time to compile.
    ir = re.sub(r" addrspace\(\d\)", "", ir).replace("llvm.loop.unroll.full", "llvm.loop.unroll.disable")
    return (
        f"{ir}\n@emulated_variables = constant [{len(shared)} x {{ptr, i64}}] [{', '.join(shared)}]\n"
        "declare ptr @emulated_access(ptr, i64, i64, i32, i32, i32)\ndeclare void @emulated_trap(i32)\n"
    )


def _size(type_):
    return f"i64 ptrtoint (ptr getelementptr ({type_}, ptr null, i32 1) to i64)"
