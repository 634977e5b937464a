"""Artifacts: typed pieces of work that travel with a request or a result."""

from typing import Annotated
from uuid import UUID, uuid4

from pydantic import BaseModel, Field

from bus.wire.fields import U32, Json, Model, Timestamp, Variant, now, tagged_reader, tagged_writer


class Severity(Variant):
    CRITICAL = "Critical"
    HIGH = "High"
    MEDIUM = "Medium"
    LOW = "Low"
    INFO = "Info"


class Finding(Model):
    title: str
    description: str
    severity: Severity
    location: str | None = None
    suggestion: str | None = None


class Ticket(Model):
    severity: Severity
    category: str


class CodeChange(Model):
    files: list[str]


class TestCounts(Model):
    passed: U32
    failed: U32


class Analysis(Model):
    findings: list[Finding]


class Decision(Model):
    choice: str
    rationale: str


class Data(Model, serialize_by_alias=True, validate_by_name=True):
    # A pydantic model cannot have a field called `schema`.
    schema_name: str = Field(alias="schema")


class CustomKind(Model):
    name: str


_KINDS: dict[str, type[BaseModel]] = {
    "Ticket": Ticket,
    "CodeChange": CodeChange,
    "TestResult": TestCounts,
    "Analysis": Analysis,
    "Decision": Decision,
    "Data": Data,
    "Custom": CustomKind,
}
ArtifactKind = Annotated[
    Ticket | CodeChange | TestCounts | Analysis | Decision | Data | CustomKind,
    tagged_reader(_KINDS),
    tagged_writer(_KINDS),
]


class Artifact(Model):
    id: UUID
    kind: ArtifactKind
    path: str | None = None
    content: Json = None
    checksum: str
    created_at: Timestamp

    @classmethod
    def new(
        cls, kind: ArtifactKind, content: object = None, *, path: str | None = None
    ) -> "Artifact":
        return cls(id=uuid4(), kind=kind, path=path, content=content, checksum="", created_at=now())
