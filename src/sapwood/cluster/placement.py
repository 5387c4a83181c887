"""What a run needs of a cluster, whether that can ever be had, and reserving it."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from sapwood.contracts.errors import InputError, RunError
from sapwood.manifest.classic import ClassicManifest
from sapwood.manifest.cluster import Needs
from sapwood.manifest.schema import Manifest
from sapwood.rollout.placing import Kind
from sapwood.rollout.pool import worker_count

log = logging.getLogger(__name__)
Resources = Mapping[str, float]
Nodes = Sequence[tuple[Resources, float]]
"""Each kind of node, and how many there can be."""
_MENTION_AFTER, _NODE_ID = 10, "ray.io/node-id"


@dataclass(frozen=True)
class Demand:
    each: Resources
    count: int
    beside: Kind | None = None
    """Each shares a bundle, and so a node and a GPU, with one of these."""


Demands = Mapping[Kind, Demand]


@dataclass(frozen=True)
class Reservation:
    group: PlacementGroup
    demands: Demands

    def options(self, kind: Kind, number: int) -> dict[str, object]:
        """Ray's, for a task or an actor."""
        own, demand = dict(self.demands[kind].each), self.demands[kind]
        index = [*_bundles(self.demands)].index((demand.beside or kind, number))
        strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(self.group, index)
        named = {
            "num_cpus": own.pop("CPU", 0),
            "num_gpus": own.pop("GPU", 0),
            "memory": own.pop("memory", None),
        }
        return {**named, "resources": own, "scheduling_strategy": strategy}


def demands_of(manifests: Sequence[Manifest | ClassicManifest], nodes: Nodes) -> Demands:
    """Of several stages, the most of each kind."""
    found: dict[Kind, Demand] = {}
    for manifest in manifests:
        for kind, demand in _demands(manifest, any(it.get("GPU") for it, _ in nodes)):
            if demand.count > (found[kind].count if kind in found else 0):
                found[kind] = demand
    return found


def _demands(manifest: Manifest | ClassicManifest, has_gpus: bool) -> Iterator[tuple[Kind, Demand]]:
    assert manifest.cluster
    needs = manifest.cluster.learner
    if isinstance(manifest, ClassicManifest):
        gpus = manifest.train.device.startswith("cuda") if needs.gpus is None else needs.gpus
        yield "learner", Demand(_resources(needs, gpus), manifest.cluster.learners)
        return
    device, servers = manifest.model.device, manifest.servers
    is_wanted = device.startswith("cuda") or (device == "auto" and has_gpus)
    gpus = is_wanted and manifest.backend.name == "builtin" if needs.gpus is None else needs.gpus
    plays = manifest.plays("train") or (manifest.plays("eval") and manifest.tasks.eval is not None)
    share = 0.5 if plays and servers and servers.colocate else 1
    ranks = manifest.parallel.ranks if manifest.parallel else None
    yield "learner", Demand(_resources(needs, gpus * share), ranks or 1)
    if plays and servers and not servers.urls:
        each = _resources(manifest.cluster.sampler, servers.gpus * share)
        yield "sampler", Demand(each, servers.replicas, "learner" if servers.colocate else None)
    if plays and manifest.rollout.mode != "inline":
        yield "worker", Demand(_resources(manifest.cluster.worker, 0), worker_count(manifest))


def _resources(needs: Needs, gpus: float) -> Resources:
    found = {"CPU": needs.cpus, "GPU": gpus, "memory": round(needs.memory_gb * 2**30), **needs.resources}
    return {name: float(amount) for name, amount in found.items() if amount}


def _bundles(demands: Demands) -> dict[tuple[Kind, int], Counter[str]]:
    bundles: dict[tuple[Kind, int], Counter[str]] = {}
    for kind, demand in demands.items():
        for number in range(demand.count):
            bundles.setdefault((demand.beside or kind, number), Counter()).update(demand.each)
    return bundles


def possible_nodes() -> Nodes:
    """Those that are there, or all that an autoscaler may start."""
    with suppress(AttributeError):  # Ray has no public way to ask
        if (config := ray._private.state.state.get_cluster_config()) and config.node_group_configs:
            groups = config.node_group_configs
            return [(dict(it.resources), math.inf if it.max_count < 0 else it.max_count) for it in groups]
    return [(it["Resources"], 1) for it in ray.nodes() if it["Alive"]]


def check_possible(demands: Demands, nodes: Nodes) -> None:
    bundles = _bundles(demands)
    for kind, demand in demands.items():
        if not demand.beside and (room := _room_for(each := bundles[kind, 0], nodes)) < demand.count:
            problem = f"{demand.count} with {_listed(each)} each are needed, and there is room for {room:g}"
            raise InputError(f"{problem}. {_described(nodes, each)}", f"cluster.{kind}")
    for name, needed in (total := sum(bundles.values(), Counter())).items():
        if sum(it[name] * count for it, count in nodes if it.get(name)) < needed - 1e-6:
            parts = ", ".join(f"{it.count} {kind}{'s' * (it.count > 1)}" for kind, it in demands.items())
            raise InputError(f"its {parts} need {_listed(total)}. {_described(nodes, total)}", "cluster")


def _room_for(bundle: Resources, nodes: Nodes) -> float:
    fitting = [(min(it.get(name, 0) / bundle[name] for name in bundle), count) for it, count in nodes]
    return sum(math.floor(times + 1e-6) * count for times, count in fitting if times + 1e-6 >= 1)


def _listed(resources: Resources) -> str:
    return ", ".join(
        f"{amount / 2**30:.3g} GB of memory" if name == "memory" else f"{amount:g} {name}"
        for name, amount in resources.items()
    )


def _described(nodes: Nodes, names: Resources) -> str:
    kinds: Counter[str] = Counter()
    for node, count in nodes:
        kinds.update({_listed({name: node.get(name, 0) for name in names}): count})  # type: ignore[dict-item]
    having = "; ".join(f"{count:g} with {it}" for it, count in kinds.items())
    return f"The cluster's nodes are, at most: {having}. Ask for less, or add nodes."


@contextmanager
def reserved(
    demands: Demands, near: bool, patience: float, stopping: Callable[[], bool]
) -> Iterator[Reservation | None]:
    """All at once, so that two runs never hold half each. `near` prefers this node for the first learner.

    It yields None if it was stopped.
    """
    bundles, here = [*map(dict, _bundles(demands).values())], ray.get_runtime_context().get_node_id()
    near &= bool(_room_for(bundles[0], [(it["Resources"], 1) for it in ray.nodes() if it["NodeID"] == here]))
    labels = [{_NODE_ID: here} if near and not number else {} for number in range(len(bundles))]
    group, began = placement_group(bundles, bundle_label_selector=labels if near else None), time.monotonic()
    wanted, is_mentioned = _listed(sum(map(Counter, bundles), Counter())), False
    try:
        while not (group.wait(1) or stopping()):
            if (waited := time.monotonic() - began) > patience:
                raise RunError(
                    f"The cluster had no room for {wanted} within {patience:g} s (cluster.patience)."
                )
            if waited > _MENTION_AFTER and not is_mentioned:
                is_mentioned = True
                log.warning("Waiting for up to %g s (cluster.patience) for %s.", patience, wanted)
        yield None if stopping() else Reservation(group, demands)
    finally:
        remove_placement_group(group)
