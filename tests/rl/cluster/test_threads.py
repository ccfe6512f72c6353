"""How many threads each actor gets."""

import pytest

from nibble.core.errors import InputError
from nibble.rl.cluster.placement import Placement, Slot, asked_threads, shared_cores
from nibble.rollout.settings import RolloutSettings


@pytest.mark.parametrize(
    ("ranks", "engines", "device", "keys", "expected"),
    [
        ("a", "a", "cpu", {}, ([8], [8])),
        ("a", "a", "cpu", {"overlap": True}, ([4], [4])),
        ("aaa", "bb", "cpu", {"overlap": True}, ([2, 2, 2], [1, 1])),
        ("aab", "aaaa", "cpu", {}, ([4, 4, 1], [2, 2, 2, 2])),
        ("a", "a", "cpu", {"engine": "sglang"}, ([8], [1])),
        ("a", "a", "cuda", {}, ([1], [1])),
    ],
)
def test_actors_that_compute_at_once_share_their_nodes_cores(ranks, engines, device, keys, expected):
    places = Placement(*([Slot(node, {}) for node in nodes] for nodes in (ranks, engines)), device)
    for asked, wanted in (None, expected), (5, ([5] * len(ranks), [5] * len(engines))):
        shared = shared_cores(places, RolloutSettings(**keys), {"a": 8, "b": 1}, asked)
        assert ([slot.threads for slot in shared.trainer], [slot.threads for slot in shared.rollouts]) == wanted


@pytest.mark.parametrize("text", ["0", "many", "-1"])
def test_a_bad_number_of_threads_is_refused(monkeypatch, text):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    with pytest.raises(InputError, match="OMP_NUM_THREADS"):
        asked_threads()
