"""Finding out what hardware a run has, and turning a layout on it into devices and addresses."""

import logging
import os

from grpo import driver
from grpo.cluster import slurm
from grpo.cluster.placement import Layout, Needs, Seat, place
from grpo.cluster.protocol import Placement
from grpo.cluster.settings import ClusterSettings
from grpo.engines.protocol import Slot
from grpo.engines.settings import InferenceSettings
from grpo.learner.settings import TrainModelSettings
from grpo.rollout.settings import ModeSettings

log = logging.getLogger(__name__)


def plan(
    cluster: ClusterSettings,
    train_model: TrainModelSettings,
    inference: InferenceSettings,
    mode: ModeSettings,
    gpus: int,
) -> Layout:
    """The layout of a run that has `gpus` GPUs on each node."""
    started_here = not (inference.backend.embedded or _urls(inference))
    needs = Needs(
        ranks=train_model.num_devices,
        replicas=inference.num_replicas if started_here else 0,
        gpus_per_replica=inference.tensor_parallel_size,
        embedded=inference.backend.embedded,
        overlap=mode.name == "async",
        share=cluster.share_devices,
    )
    return place(cluster.nodes, gpus, needs)


def planned_gpus(
    cluster: ClusterSettings, train_model: TrainModelSettings, inference: InferenceSettings, mode: ModeSettings
) -> int:
    """How many GPUs each node will have. Where there is none, `gpu_memory_gb` stands for as many as the run needs."""
    if cluster.name == "slurm":
        return cluster.gpus_per_node
    if (present := driver.count_gpus()) or not cluster.gpu_memory_gb:
        return present
    started_here = not (inference.backend.embedded or _urls(inference))
    parts = train_model.num_devices, started_here * inference.num_replicas * inference.tensor_parallel_size
    return max(cluster.gpus_per_node, sum(parts) if mode.name == "async" else max(parts))


def allocate(
    cluster: ClusterSettings, train_model: TrainModelSettings, inference: InferenceSettings, mode: ModeSettings
) -> Placement:
    """Called on every rank, once the run is where it will train."""
    import torch

    rank, gpus = int(os.environ.get("RANK", 0)), torch.cuda.device_count()
    if cluster.name == "slurm":
        if gpus < cluster.gpus_per_node and rank == 0:
            log.warning("cluster.gpus_per_node=%d, but torch can use %d GPUs here.", cluster.gpus_per_node, gpus)
        gpus = min(gpus, cluster.gpus_per_node)
    layout = plan(cluster, train_model, inference, mode, gpus)
    device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if gpus else "cpu"
    if rank:
        return Placement((), layout.shared, device)
    slots = tuple(Slot() for _ in _urls(inference)) or _slots(layout.replicas, gpus)
    return Placement(slots, layout.shared, device)


def _slots(seats: tuple[Seat, ...], gpus: int) -> tuple[Slot, ...]:
    local = driver.visible_devices(os.environ.get("CUDA_VISIBLE_DEVICES", "")) or [str(index) for index in range(gpus)]
    if not any(seat.node for seat in seats):
        return tuple(Slot(tuple(local[gpu] for gpu in seat.gpus)) for seat in seats)
    nodes = slurm.nodes()
    trainer = slurm.address(nodes[0])
    slots = []
    for seat in seats:
        if seat.node == 0:
            slots.append(Slot(tuple(local[gpu] for gpu in seat.gpus), trainer_address=trainer))
            continue
        launcher = slurm.launcher(nodes[seat.node])
        # Slurm may have given the job other GPUs on that node than on this one.
        there = driver.visible_devices(slurm.call(*launcher, "printenv", "CUDA_VISIBLE_DEVICES") if seat.gpus else "")
        slots.append(Slot(tuple(there[gpu] for gpu in seat.gpus), slurm.address(nodes[seat.node]), trainer, launcher))
    return tuple(slots)


def _urls(inference: InferenceSettings) -> list[str]:
    return getattr(inference.backend, "urls", [])
