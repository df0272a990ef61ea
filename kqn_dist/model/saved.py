"""The saved model: a KQN, its vocabulary, and what reports need. Nothing about any one student."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.torch
import torch
from torch import Tensor

from kqn_dist.core.batch import Floats, Histories
from kqn_dist.core.errors import InputError, check_format
from kqn_dist.model.kqn import KQN
from kqn_dist.model.questions import Questions, annotated
from kqn_dist.model.skill_pairs import SkillPairs
from kqn_dist.ops.operands import Weights
from kqn_dist.storage.locations import Location, parquet_bytes

FORMAT = 2
HEADER, WEIGHTS, SKILLS = "model.json", "weights.safetensors", "skill_vectors.parquet"
QUESTIONS, ITEMS, NEXT_SKILLS = "questions.safetensors", "items.parquet", "next_skills.parquet"
SKILL_PAIRS = "skill_pairs.safetensors"

NO_ITEMS = pa.schema(
    {
        "item_id": pa.string(),
        "skill_ids": pa.list_(pa.string()),
        "difficulty": pa.float32(),
        "responses": pa.int64(),
    }
).empty_table()
NO_NEXT_SKILLS = pa.schema({"skill": pa.int32(), "next": pa.int32(), "students": pa.int64()}).empty_table()


@dataclass(frozen=True)
class SavedModel:
    network: KQN
    settings: dict[str, Any]
    skill_ids: list[str]
    skill_names: list[str]  # "" where there is none
    skill_responses: list[int]
    state_mean: Tensor  # of the training students' last knowledge states
    state_covariance: Tensor
    questions: Questions | None = None  # if the network has a context
    items: Any = field(default_factory=lambda: NO_ITEMS)  # those questions as users know them, in Arrow
    format: int = FORMAT
    next_skills: Any = field(default_factory=lambda: NO_NEXT_SKILLS)  # see scoring/next_skills.py
    trained_on: list[dict[str, Any]] = field(default_factory=list)  # see data/provenance.py
    skill_pairs: SkillPairs | None = None  # format 1 has none
    origin: dict[str, Any] = field(default_factory=dict)  # `date`, `students`, `responses`, `fingerprint`

    def to(self, device: torch.device) -> SavedModel:
        """The same model, scoring on `device`."""
        if device == self.network.device:
            return self
        return replace(self, network=KQN.from_tensors(self.network.state_dict()).to(device))

    @property
    def weights(self) -> Weights:
        return self.network.freeze().weights

    @property
    def knows_breaks(self) -> bool:
        return self.network.context is not None and self.network.context.knows_breaks

    def annotate(self, histories: Histories) -> Histories:
        """Histories with `item` hashes, as the network reads them."""
        return annotated(histories, self.questions)

    @cached_property
    def skill_vectors(self) -> Floats:
        return self.network.skill_vectors().detach().cpu().numpy()

    @cached_property
    def digest(self) -> str:
        """Equal for models that give equal results."""
        questions = b"" if self.questions is None else self.questions.to_bytes()
        return hashlib.sha256(self._tensors() + json.dumps(self.skill_ids).encode() + questions).hexdigest()[
            :32
        ]

    def save(self, folder: Location) -> None:
        vectors = self.skill_vectors
        skills = {
            "skill_id": self.skill_ids,
            "skill_name": self.skill_names,
            "responses": self.skill_responses,
            "vector": pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1]),
        }
        files = {WEIGHTS: self._tensors(), SKILLS: parquet_bytes(pa.table(skills)).to_pybytes()}
        if self.questions is not None:
            files |= {QUESTIONS: self.questions.to_bytes(), ITEMS: parquet_bytes(self.items).to_pybytes()}
        if len(self.next_skills):
            files[NEXT_SKILLS] = parquet_bytes(self.next_skills).to_pybytes()
        if self.skill_pairs is not None:
            files[SKILL_PAIRS] = self.skill_pairs.to_bytes()
        for name, content in files.items():
            (folder / name).write(content)
        checksums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        header = {"format": self.format, "settings": self.settings, "trained_on": self.trained_on}
        (folder / HEADER).write_json(header | {"origin": self.origin, "sha256": checksums})

    @classmethod
    def load(cls, folder: Location, name: str | None = None) -> SavedModel:
        what = f"The model {name or folder.shown}"
        header = (folder / HEADER).read_json()
        check_format(what, header.get("format"), FORMAT)

        def content(file: str) -> bytes:
            found = (folder / file).read() if (folder / file).is_file() else b""
            if hashlib.sha256(found).hexdigest() != header.get("sha256", {}).get(file):
                raise InputError(f"{what} is damaged: {file} is missing or not as it was saved.")
            return found

        def table(file: str) -> Any:
            return pq.ParquetFile(pa.BufferReader(content(file))).read(use_threads=False)

        tensors = safetensors.torch.load(content(WEIGHTS))
        moments = tensors.pop("state_mean"), tensors.pop("state_covariance")
        ids, names, responses = (
            table(SKILLS).select(["skill_id", "skill_name", "responses"]).to_pydict().values()
        )
        network = KQN.from_tensors(tensors)
        model = cls(
            network, header.get("settings", {}), ids, names, responses, *moments, format=header["format"]
        )
        model = replace(model, trained_on=header.get("trained_on", []), origin=header.get("origin", {}))
        if SKILL_PAIRS in header["sha256"]:
            model = replace(model, skill_pairs=SkillPairs.from_bytes(content(SKILL_PAIRS)))
        if NEXT_SKILLS in header["sha256"]:
            model = replace(model, next_skills=table(NEXT_SKILLS))
        if network.context is None:
            return model
        return replace(model, questions=Questions.from_bytes(content(QUESTIONS)), items=table(ITEMS))

    def _tensors(self) -> bytes:
        moments = {"state_mean": self.state_mean, "state_covariance": self.state_covariance}
        return safetensors.torch.save({n: t.cpu() for n, t in (self.network.state_dict() | moments).items()})
