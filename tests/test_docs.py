"""Every example in the README and the docs is run."""

import json
import re
import shlex
import signal
import sys
from pathlib import Path

import pytest

from bus import AgentMessage
from bus.wire.cards import Card
from bus.wire.topology import Topology
from bus_agents.teamfile import load_team

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
PAGES = sorted(ROOT.glob("docs/*.md"))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def save(code, folder):
    named = re.match(r"# (\w+\.py)\n", code)
    file = folder / (named[1] if named else "example.py")
    file.write_text(code)
    return file


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(blocks(page, "python"), 1)
    ],
)
async def test_an_example_in_the_docs_runs(code, spawn, tmp_path, bus_url):
    file = save(code, tmp_path)
    runner = ["-m", "pytest", "-q", "--rootdir", tmp_path] if file.name.startswith("test_") else []
    process = spawn(*runner, file, env={"BUS_URL": "memory://", "BUS_TEST_URL": bus_url})
    assert await process.exit_code() == 0, process.stdout + process.stderr


async def test_the_readmes_team_answers_the_command_and_the_program(
    rabbitmq, spawn, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    _, program = [save(code, tmp_path) for code in blocks(README, "python")]
    commands = {
        words[2]: words[1:]
        for block in blocks(README, "sh")
        for line in block.splitlines()
        if (words := shlex.split(line, comments=True))[1] == "bus"
    }
    team = await spawn("-m", *commands["run"]).says("ready")
    for caller in (spawn("-m", *commands["ask"]), spawn(program), spawn(program)):
        assert (await caller.exit_code(), caller.stdout) == (0, "Read a paper on queues.\n")
    team.signal(signal.SIGINT)
    assert await team.exit_code() == 0


def test_the_readmes_team_file_loads(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "never sent")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))
    (file := tmp_path / "agents.toml").write_text(*blocks(README, "toml"))
    assert [agent.name for agent in load_team(file)] == ["tester", "lead"]


def test_the_protocols_samples_are_valid():
    envelope, response, card = blocks(ROOT / "docs/protocol.md", "json")
    assert json.loads(AgentMessage.from_json(envelope).to_json()) == json.loads(envelope)
    assert AgentMessage.from_json(response).correlation_id == AgentMessage.from_json(envelope).id
    assert json.loads(Card.model_validate_json(card).model_dump_json()) == json.loads(card)


def test_the_protocol_states_every_queue_argument():
    topology, page = Topology("t"), (ROOT / "docs/protocol.md").read_text()
    parts = [
        *topology.exchanges(),
        *topology.shared_queues(),
        topology.agent_queue("a", "tasks"),
        topology.mailbox("c", "m"),
        topology.process_queue("p"),
    ]
    stated = [f"`{k}: {v}`".replace("bus.t", "P") for p in parts for k, v in p.arguments.items()]
    assert [argument for argument in stated if argument not in page] == []


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            anchors = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in anchors, (path, anchor)
