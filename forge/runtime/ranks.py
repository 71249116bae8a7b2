"""A process's place in its mesh."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DistRankInfo:
    tp_rank: int
    dp_rank: int
    pp_rank: int


@dataclass(frozen=True)
class DistGlobalInfo:
    tp_size: int
    dp_size: int
    pp_size: int


@dataclass(frozen=True)
class Place:
    """Where a rank is. Ranks fill one host after another, and `rank = dp_rank * tp_size + tp_rank`."""

    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1
    tp_size: int = 1
    master_addr: str = "127.0.0.1"
    master_port: int = 0
    devices: tuple[str, ...] = ()
    """The mesh's GPUs on this host. `LOCAL_RANK` indexes them."""
    replica: int = 0
    """The replica's index in its service. No index is used twice."""
    incarnation: int = 0
    """How often that replica has been restarted."""

    @property
    def local_rank(self) -> int:
        return self.rank % self.local_world_size

    def environment(self) -> dict[str, str]:
        """The variables that torch.distributed reads."""
        return {
            "WORLD_SIZE": str(self.world_size),
            "RANK": str(self.rank),
            "LOCAL_WORLD_SIZE": str(self.local_world_size),
            "LOCAL_RANK": str(self.local_rank),
            "MASTER_ADDR": self.master_addr,
            "MASTER_PORT": str(self.master_port),
            "CUDA_VISIBLE_DEVICES": ",".join(self.devices),
        }
