"""A crash at every commit, publish and ack of one nested run, in turn."""

import json
from collections import defaultdict

import pytest

from support import PROGRAMS

LANES = 2


@pytest.mark.timeout(400)
async def test_a_crash_at_any_point_loses_and_repeats_nothing(rabbitmq, spawn, journal):
    program = PROGRAMS / "crash_points.py"
    lanes = [
        spawn(program, n + 1, LANES, env={"BUS_TEAM": f"{rabbitmq}-{n}"}) for n in range(LANES)
    ]
    assert [await lane.exit_code(within=380) for lane in lanes] == [0] * LANES

    runs = defaultdict(list)
    for line in journal.lines():
        point, _, what = line.partition(" ")
        runs[int(point)].append(what)
    for point, story in runs.items():
        assert story[-1] == f"answered {json.dumps(['plan', ['search', 'draft']])}", point
        for step in ("plan", "search", "draft"):
            assert f"began {step}" not in story[story.index(f"recorded {step}") :], (point, story)
    deaths = [what for story in runs.values() for what in story if what.startswith("died")]
    assert set(deaths) == {"died at commit", "died at publish", "died at ack"}
    assert len(deaths) >= 25
