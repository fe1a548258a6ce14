"""What each way of running a source costs on a machine: the content of `m3 plan`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from mlx_minimax_m3.checkpoint.inventory import Inventory
from mlx_minimax_m3.checkpoint.machine import Machine
from mlx_minimax_m3.checkpoint.memory import MemoryPlan
from mlx_minimax_m3.checkpoint.origin import Origin, open_origin, side_files
from mlx_minimax_m3.checkpoint.recipe import KEEP, Recipe
from mlx_minimax_m3.checkpoint.releases import RELEASES
from mlx_minimax_m3.checkpoint.sizes import GIB

MAC_SIZES = tuple(size * GIB for size in (8, 16, 24, 32, 36, 48, 64, 96, 128, 192, 256, 512))


class Choice(NamedTuple):
    recipe: Recipe
    disk: int
    """Bytes that the result takes, besides any source that is already there."""
    plan: MemoryPlan


@dataclass(frozen=True)
class Survey:
    inventory: Inventory
    download: int
    side_bytes: int
    """Of the tokenizer, the drafter and the like."""

    @classmethod
    def of(cls, origin: Origin) -> Self:
        checkpoint = origin.checkpoint(Path(origin.name))
        shards = {tensor.file.name for stored in checkpoint.matrices.values() for tensor in stored.tensors()}
        side = side_files(origin)
        download = sum(map(origin.download_size, [*shards, *side]))
        return cls(Inventory.of(checkpoint), download, sum(origin.files[name] for name in side))

    @classmethod
    def read(cls, source: str, notify: Callable[[str], None]) -> Self:
        """From the source's headers; for a known release that cannot be reached, from what is known."""
        from mlx_minimax_m3.checkpoint.hub import HubError

        try:
            return cls.of(open_origin(source))
        except HubError as error:
            if source not in RELEASES:
                raise
            notify(f"{error} Using the sizes that it was published with.")
        inventory, side = RELEASES[source].inventory(), RELEASES[source].side_bytes
        return cls(inventory, inventory.nbytes + side, side)

    def choice(self, recipe: Recipe, kv_bits: int | None = None) -> Choice:
        output = recipe.apply(self.inventory)
        disk = self.download if recipe == KEEP else output.nbytes + self.side_bytes
        return Choice(recipe, disk, MemoryPlan.of(output, kv_bits))


def smallest_mac(plan: MemoryPlan) -> int | None:
    """The least memory that Apple sells on which a plan fits, with the GPU limit raised."""
    macs = map(Machine.mac, MAC_SIZES)
    return next((mac.total for mac in macs if plan.on(mac).usable_context(mac.raised)), None)
