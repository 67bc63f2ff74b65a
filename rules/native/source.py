"""The text of the LLVM function that is being written."""

from __future__ import annotations

from contextvars import ContextVar


class Source:
    """`width` is the number of lanes in a vector. With `contracts`, a product and a sum may round once."""

    def __init__(self, width: int, contracts: bool) -> None:
        self.width, self.flags = width, "contract " if contracts else ""
        self.lines: list[str] = []
        self._allocations: list[str] = []
        self._declarations: dict[str, None] = {}

    def value(self, instruction: str) -> str:
        self.lines.append(f"%v{len(self.lines)} = {instruction}")
        return f"%v{len(self.lines) - 1}"

    def labels(self, *roles: str) -> list[str]:
        return [f"{role}{len(self.lines)}" for role in roles]

    def allocate(self, kind: str) -> str:
        name = f"%a{len(self._allocations)}"
        self._allocations.append(f"{name} = alloca {kind}, align 64")
        return name

    def intrinsic(self, result: str, name: str, *arguments: tuple[str, str]) -> str:
        """Each argument is a type and a value."""
        self._declarations[f"declare {result} @llvm.{name}({', '.join(kind for kind, _ in arguments)})"] = None
        instruction = f"call {result} @llvm.{name}({', '.join(map(' '.join, arguments))})"
        if result != "void":
            return self.value(instruction)
        self.lines.append(instruction)
        return ""

    def text(self) -> str:
        """The function takes a table of 64-bit arguments, and returns whether it gave up."""
        body = "\n".join(["entry:", *self._allocations, *self.lines, "ret i32 0"])
        return "\n".join([f"define i32 @kernel(ptr noalias %table) nounwind {{\n{body}\n}}", *self._declarations])


CURRENT: ContextVar[Source] = ContextVar("source")
