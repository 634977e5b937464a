"""What the bridge owes the sandbox, kept in its ledger, where the sandbox cannot reach."""

import hashlib
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from bus import Transaction
from bus_agents.spool.files import File


@dataclass(frozen=True)
class Record:
    """A request that has been taken.

    With no `code`, its task is still to be heard. Once it is `staged`, the reply is whole in
    ID.KIND.writing, and that file's absence proves that it was renamed. A `closed` one is kept
    only while its request cannot be removed.
    """

    file: File
    deadline: float
    subject: str = ""
    task_id: str | None = None
    agent: str | None = None
    code: str | None = None
    reason: str = ""
    staged: bool = False
    closed: bool = False

    @property
    def kind(self) -> str:
        return "answer" if self.code == "answered" else "refused"


class Records:
    """One folder's records, as one value in the ledger."""

    def __init__(self, folder: Path) -> None:
        self._key = f"spool:{hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]}"

    def task_key(self, file: File) -> str:
        """The same for one file, and another for each later use of its ID."""
        return f"{self._key}:{_slot(file)}:{file.stamp}:{file.changed}"

    def load(self, db: Transaction) -> list[Record]:
        return [
            Record(File(os.fsdecode(bytes.fromhex(slot)), *fields["file"]), **fields["rest"])
            for slot, fields in sorted(db.get(self._key, {}).items())
        ]

    def save(self, db: Transaction, record: Record) -> None:
        file, rest = record.file, asdict(record)
        del rest["file"]
        fields = {"file": [file.stamp, file.changed], "rest": rest}
        db.put(self._key, db.get(self._key, {}) | {_slot(file): fields})

    def forget(self, db: Transaction, record: Record) -> None:
        records = db.get(self._key, {})
        records.pop(_slot(record.file), None)
        db.put(self._key, records or None)


def _slot(file: File) -> str:
    """A file's name need not be text that JSON can hold."""
    return os.fsencode(file.id).hex()
