"""Rules of the Metal Shading Language that a C++ compiler does not enforce."""

import re

from tests.emulator.errors import RejectedError

_SCALAR = r"(?:float|half|bfloat|u?char|u?short|u?int|u?long|bool|size_t|\w+_t|T)\d?"
_TEXT_RULES = {
    r"[^\x00-\x7f]": "MLX reads source as ASCII",
    r"\blong\s+long\b": "Metal has no long long",
    r"\bgoto\b": "Metal has no goto",
    r"(?<!\[\[)\b(?:kernel|vertex|fragment)\b": "this name is a keyword of Metal",
    r"[=(,]\s*\[[&=]?\]\s*[({]": "older Metal has no lambdas",
    rf"(?:^|[(,;{{<])\s*(?:const\s+)?{_SCALAR}\s*(?:\*|&(?!&))\s*(?:[)>]|\w+\s*[=,);])": (
        "a pointer or reference needs an address space"
    ),
}
_BFLOAT = r"'(?:[^']*':')?[^']*__bf16'"
_TREE_RULES = (
    rf"ImplicitCastExpr .*{_BFLOAT} <FloatingCast>$",
    rf"CompoundAssignOperator .*{_BFLOAT} lvalue .*ComputeResultTy='float'",
)


def without_comments(source):
    return re.sub(r"//.*|/\*[\s\S]*?\*/", lambda match: "\n" * match[0].count("\n"), source)


def check_text(source):
    for number, line in enumerate(source.splitlines(), 1):
        for pattern, rule in _TEXT_RULES.items():
            if re.search(pattern, line if "ASCII" in rule else without_comments(line)):
                raise RejectedError(f"line {number}: {rule}: {line.strip()}")


def check_tree(dump):
    """`dump` is clang's syntax tree, with templates instantiated."""
    for pattern in _TREE_RULES:
        if match := re.search(pattern, dump, re.MULTILINE):
            raise RejectedError(f"Metal does not convert to bfloat implicitly: {match[0]}")


def check_ir(ir):
    if "addrspacecast" in ir:
        raise RejectedError("a cast from one address space to another")
    for name, space in re.findall(r"^@(\S+) = [\w ()]*?(?:addrspace\((\d)\) )?global ", ir, re.MULTILINE):
        if space != "3":
            raise RejectedError(f"{name} is a mutable global")
        if "custom_kernel_" not in name:
            raise RejectedError(f"{name} is threadgroup memory declared outside the kernel")
    for name, body in re.findall(r"^define [^@]*(@[\w.]+)\((.*?)^}", ir, re.MULTILINE | re.DOTALL):
        if f"{name}(" in body:
            raise RejectedError(f"{name} is recursive")
