"""What the team is given, and what it gives back."""

from typing import Literal, get_args

from pydantic import BaseModel

Severity = Literal["high", "medium", "low"]


class Source(BaseModel):
    """A file travels with its text, so that the agents can run on any machine."""

    path: str
    text: str

    @property
    def is_python(self) -> bool:
        return self.path.lower().endswith((".py", ".pyi", ".pyw"))


class Finding(BaseModel):
    path: str
    line: int
    severity: Severity
    rule: str
    message: str

    @property
    def rank(self) -> tuple[int, str, int, str]:
        return get_args(Severity).index(self.severity), self.path, self.line, self.rule


class Review(BaseModel):
    """One reviewer's answer to one task."""

    task: str
    agent: str
    files: int
    findings: list[Finding]
