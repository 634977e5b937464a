"""`bus agents` and `bus dead list`."""

import asyncio
import json
from base64 import b64decode

from aio_pika import Message

from bus import Agent, connect
from programs.cli_agents import worker
from programs.cli_driver import Terminal, bus
from support import amqp, dead_letters


async def put(queue, *messages):
    async with amqp() as channel:
        await asyncio.gather(*(channel.default_exchange.publish(m, queue) for m in messages))


async def test_an_empty_team(rabbitmq):
    assert (await bus("agents", "--json")).succeeded() == "[]\n"
    assert "has no agents" in (await bus("agents")).err
    ran = await bus("dead", "list")
    assert (ran.code, ran.out, ran.err) == (0, "", "there are no dead letters\n")


async def test_agents(rabbitmq):
    async with connect(agents=[Agent("gone")]):
        pass
    async with connect(agents=[worker]):
        gone, live = json.loads((await bus("agents", "--json")).succeeded())
        heading, _, row = (await bus("agents")).succeeded().splitlines()
        with Terminal("agents", columns=50) as narrow:
            assert await narrow.exit_code() == 0
            assert "Does [b]as\\x1b[2J told" in narrow.screen
    assert (gone["name"], gone["status"], gone["replicas"]) == ("gone", "offline", 0)
    assert (live["status"], live["replicas"], live["skills"]) == ("serving", 1, ["echo"])
    assert live["description"] == worker.description
    assert heading.split()[:6] == ["NAME", "STATUS", "REPLICAS", "STANDBY", "RUNNING", "WAITING"]
    assert row.split()[:6] == ["worker", "serving", "1", "0", "0", "0"]
    assert row.endswith("Does [b]as\\x1b[2J told")


async def test_dead_letters_keep_their_bytes_and_stay_in_the_queue(rabbitmq):
    async with connect(agents=[worker]) as team:
        inbox = f"bus.{rabbitmq}.inbox.worker"
        await put(inbox, Message("{é\x1b\r\n".encode(), message_id="[b]\x1b[2J"))
        await dead_letters(team, 1)
        await put(inbox, Message(b"\xff\x00"))
        await dead_letters(team, 2)
    ran = await bus("dead", "list", "--limit", "1")
    assert len(ran.succeeded().splitlines()) == 2
    assert "1 of 2" in ran.err
    table = (await bus("dead", "list")).succeeded()
    assert ["worker", "malformed", "[b]\\x1b[2J"] in [row.split()[1:4] for row in table.split("\n")]
    ran = await bus("dead", "list", "--json")
    text, binary = sorted(json.loads(ran.succeeded()), key=lambda row: row["id"] != "[b]\x1b[2J")
    assert (text["body"], text["body_encoding"], ran.err) == ("{é\x1b\r\n", "utf-8", "")
    assert (b64decode(binary["body"]), binary["body_encoding"]) == (b"\xff\x00", "base64")


async def test_letters_from_the_broker_and_from_strangers(rabbitmq):
    async with connect(agents=[worker]):
        pass
    async with connect() as team:
        await put(f"bus.{rabbitmq}.tasks.worker", Message(b"late", expiration=0.01))
        await dead_letters(team, 1)
    await put(f"bus.{rabbitmq}.dead", Message(b"odd", headers={"x-death": [1], "bus-at": "?"}))
    late, odd = json.loads((await bus("dead", "list", "--json")).succeeded())
    assert (late["reason"], late["agent"], late["body"]) == ("expired", "worker", "late")
    assert late["time"].endswith("Z")
    assert (odd["reason"], odd["time"], odd["body"]) == ("unknown", None, "odd")


async def test_a_long_listing_is_whole_and_in_order_of_time(rabbitmq):
    letters = [Message(b"%d" % n, headers={"bus-at": 5000 - n}) for n in range(2100)]
    async with connect():
        await put(f"bus.{rabbitmq}.dead", *letters)
    for _ in range(2):
        rows = json.loads((await bus("dead", "list", "--json", "--limit", "5000")).succeeded())
        assert [int(row["body"]) for row in reversed(rows)] == list(range(2100))
