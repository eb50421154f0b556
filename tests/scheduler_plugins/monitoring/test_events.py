from concurrent.futures import ThreadPoolExecutor

import pytest

import gpuboost as gb
from gpuboost.cluster import reserve_for_job
from scheduler_plugins.monitoring.events import ACTIONS
from tests.clusters import eventually
from tests.scheduler_plugins.monitoring.fetching import snapshot
from tests.scheduler_plugins.monitoring.names import JOB, TEAM, USER
from tests.scheduler_plugins.sharing.test_commands import command
from tests.scheduler_plugins.sharing.test_queueing import waiting


def test_the_event_log_tells_what_became_of_every_request(cluster, client, root):
    before, heard = len(client.get_events("gpuboost")), []
    client.subscribe_topic("gpuboost", heard.append)
    client.submit(abs, 0).result()  # It follows the subscription on the same stream.
    with ThreadPoolExecutor(1) as pool:
        with gb.reserve(client, 2, name=JOB, user=USER, team=TEAM, preemptible=True) as held:
            with cluster.client() as other:
                with pytest.raises(gb.ReservationError):
                    pool.submit(gb.reserve, other, 3, name="huge").result()
                with pytest.raises(gb.ReservationTimeout):
                    pool.submit(gb.reserve, other, 1, name="hasty", timeout=0).result()
                pool.submit(gb.reserve, other, 1, name="unwanted")
                command(cluster, "cancel", waiting(client, 1)[0]["id"])
            urgent = pool.submit(gb.reserve, client, 0.5, name="urgent", priority=1)
            eventually(lambda: held.preempted)
        urgent.result().release()
    with reserve_for_job(client, (1, 2), None, near=[], elastic=True, name="elastic") as elastic:
        rigid = gb.reserve(client, 1, name="rigid")
        eventually(lambda: len(elastic.workers) == 1)
    rigid.release()

    events = [event for _, event in client.get_events("gpuboost")[before:]]
    of = {name: [event for event in events if event["name"] == name] for name in {e["name"] for e in events}}
    assert {name: [event["action"] for event in own] for name, own in of.items()} == {
        JOB: ["requested", "granted", "preempted", "ended"],
        "huge": ["requested", "refused"],
        "hasty": ["requested", "expired"],
        "unwanted": ["requested", "withdrawn"],
        "urgent": ["requested", "granted", "ended"],
        "elastic": ["requested", "granted", "resized", "ended"],
        "rigid": ["requested", "granted", "ended"],
    }
    assert {event["action"] for event in events} == set(ACTIONS)
    _, granted, _, ended = of[JOB]
    assert (granted["id"], granted["user"], granted["team"]) == (held.id, USER, TEAM)
    assert (granted["n_gpus"], list(granted["workers"]), of["urgent"][1]["n_gpus"]) == (2, held.workers, 0.5)
    assert ended["reason"] == "it was released"
    assert (of["elastic"][2]["n_gpus"], list(of["elastic"][2]["workers"])) == (1, elastic.workers)
    assert "cancelled by" in of["unwanted"][1]["reason"]
    eventually(lambda: len(heard) == len(events))

    def finished():
        return [span for span in snapshot(root)["timeline"]["spans"] if span["id"] == held.id and span["end"]]

    (span,) = eventually(finished)
    assert (sorted(span["lanes"]), span["was_preempted"]) == ([0, 1], True)
    assert span["end"] - span["start"] == pytest.approx(ended["seconds"], abs=1)


@pytest.mark.parametrize("keyword", ["name", "user", "team"])
@pytest.mark.parametrize("letter", ["\n", "\x1b", "\u202e"])
def test_a_name_with_a_control_character_is_refused(client, keyword, letter):
    with pytest.raises(gb.ReservationError, match="printable") as refusal:
        gb.reserve(client, 1, **{keyword: f"a{letter}b"})
    assert letter not in str(refusal.value)
