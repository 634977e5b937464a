"""Changes to a manifest's text that leave its comments and its layout as they are."""

from collections.abc import Callable, Mapping
from typing import Any

import tomlkit
from tomlkit.items import Comment, Table

from bus.trust.parsing import FORMAT

_NEW = """\
# After editing this file, run: bus team sign DIR
format = {format}
id = "{team}"
version = 1

# Who may cancel, answer and replay the work of others: names, or role:x.
operators = []

# Who may open work with whom, one way. Each end is a name, role:x or *.
links = [
    "* -> *",
]
"""


def new_text(team: str) -> str:
    return _NEW.format(format=FORMAT, team=team)


class Document:
    """The text must be a valid manifest. Names are given in lower case, and found in any."""

    def __init__(self, text: str) -> None:
        self._top: Any = tomlkit.parse(text)

    def text(self) -> str:
        return tomlkit.dumps(self._top)

    def set_version(self, version: int) -> None:
        self._top["version"] = version

    def set_member(self, name: str, fields: Mapping[str, object]) -> None:
        if "members" not in self._top:
            self._top["members"] = tomlkit.table(is_super_table=True)
        if written := self._spelling(name):
            for key, value in fields.items():
                self._top["members"][written][key] = value
        else:
            self._top["members"][name] = dict(fields)

    def remove_member(self, name: str) -> None:
        members, written = self._top["members"], self._spelling(name)
        table = members[written]
        body = table.value.body if isinstance(table, Table) else []
        # The parser files the comments above a table under the table before it.
        last_key = max((index for index, (key, _) in enumerate(body) if key), default=0)
        below = [item for _, item in body[last_key + 1 :]]
        if not any(isinstance(item, Comment) for item in below):
            del members[written]
            return
        before = self.text()
        table.comment(mark := f"removing {id(table)}")
        marked = self.text()
        start = marked.rfind("\n", 0, marked.index(mark)) + 1
        end = before.index("\n", start) + 1 + len(table.as_string())
        comments = "".join(item.as_string() for item in below).lstrip("\n")
        self._top = tomlkit.parse(before[:start] + comments + before[end:])

    def append(self, key: str, item: str) -> None:
        if key not in self._top:
            self._top[key] = tomlkit.array()
        if key == "links" and not self._top[key]:
            self._top[key].multiline(True)
        self._top[key].append(item)

    def discard(self, key: str, unwanted: Callable[[str], bool]) -> None:
        items = self._top.get(key, [])
        for index in reversed(range(len(items))):
            if unwanted(items[index]):
                del items[index]

    def _spelling(self, name: str) -> str | None:
        return next((written for written in self._top["members"] if written.lower() == name), None)
