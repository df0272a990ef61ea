"""Reading the autoscaler's answers, which are scripted here: no Ray runs."""

from types import SimpleNamespace

import pytest


@pytest.mark.slow
def test_a_node_that_is_counted_twice_promises_nothing_more(monkeypatch):
    """Of three groups one fits. Once that is placed, its nodes look free, and a second seems to fit too."""
    from kqn_dist.cluster import autoscaler

    def status(version, refused):
        reply = autoscaler.GetClusterStatusReply()
        reply.autoscaling_state.last_seen_cluster_resource_state_version = version
        for group in refused:
            reply.autoscaling_state.infeasible_gang_resource_requests.add(details=f"{group}:PACK|PENDING")
        return reply

    statuses = iter([status(0, ""), status(0, "abc"), status(1, "bc"), status(2, "c")])
    states = iter(["PENDING", "CREATED"])
    monkeypatch.setattr(autoscaler.time, "sleep", lambda _: None)
    monkeypatch.setattr(
        autoscaler.ray.util,
        "placement_group_table",
        lambda: {"a": {"state": next(states)}, "b": {"state": "PENDING"}, "c": {"state": "PENDING"}},
    )
    asking = SimpleNamespace(answers=True, _status=statuses.__next__)
    groups = [SimpleNamespace(id=SimpleNamespace(hex=name.lower)) for name in "abc"]
    assert autoscaler.Autoscaler._wait(asking, groups, {"CPU": 1}) == 1
    assert next(statuses, None) is None
