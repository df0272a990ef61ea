"""A run between two epochs, as one safetensors file."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from kqn_dist.core.clock import now_ms
from kqn_dist.core.errors import check_format
from kqn_dist.core.settings import Settings

FORMAT = 2

# Version 1 kept all parameters end to end, in this order.
_V1_ORDER = (
    *("answer_rows", "projection", "gate_bias", "response_rows", "recurrent", "candidate_bias"),
    *("output_rows", "skill_rows", "skill_bias"),
    *("knowledge.weight", "knowledge.bias", "skill_output.weight", "skill_output.bias"),
)


@dataclass(frozen=True)
class Epoch:
    epoch: int  # from 1
    seconds: float
    train_loss: float
    valid_auc: float | None = None
    valid_log_loss: float | None = None
    ended: int | None = field(default_factory=now_ms)  # milliseconds since 1970

    @classmethod
    def from_stored(cls, values: dict[str, Any]) -> Epoch:
        """Version 1 does not say when an epoch ended."""
        defaults: dict[str, Any] = {"ended": None}
        return cls(**defaults | values)


@dataclass(frozen=True)
class Checkpoint:
    fingerprint: str  # of the data
    settings: Settings
    curve: list[Epoch]
    steps: int
    tensors: dict[str, Tensor]  # by role and parameter, such as "means/recurrent"

    def to_bytes(self) -> bytes:
        header = {
            "format": FORMAT,
            "fingerprint": self.fingerprint,
            "settings": self.settings.as_dict(),
            "curve": [asdict(epoch) for epoch in self.curve],
            "steps": self.steps,
        }
        text = torch.frombuffer(bytearray(json.dumps(header).encode()), dtype=torch.uint8)
        copies = {name: tensor.to("cpu", copy=True) for name, tensor in self.tensors.items()}
        return safetensors.torch.save({"header": text, **copies})

    @classmethod
    def from_bytes(cls, content: bytes, parameters: dict[str, Tensor]) -> Checkpoint:
        """`parameters` are those of the network that is to carry on, whose shapes version 1 does not hold."""
        tensors = safetensors.torch.load(content)
        header = json.loads(tensors.pop("header").numpy().tobytes())
        check_format("The checkpoint", header.get("format"), FORMAT)
        if header["format"] == 1:
            header["steps"] = int(tensors.pop("steps"))
            tensors = _named(tensors, {name: parameters[name] for name in _V1_ORDER if name in parameters})
        curve = [Epoch.from_stored(epoch) for epoch in header["curve"]]
        return cls(
            header["fingerprint"], Settings.from_stored(header["settings"]), curve, header["steps"], tensors
        )


def _named(vectors: dict[str, Tensor], parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    vectors["means"], vectors["squares"] = vectors.pop("moments")
    sizes = [parameter.numel() for parameter in parameters.values()]
    return {
        f"{role}/{name}": piece.view(parameter.shape)
        for role, vector in vectors.items()
        if len(vector) == sum(sizes)  # otherwise it is of other data or settings, which the header shows
        for (name, parameter), piece in zip(parameters.items(), vector.split(sizes), strict=True)
    }
