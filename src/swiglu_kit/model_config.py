"""A model's MLP sizes, from its Hugging Face `config.json`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_NESTED = ("thinker_config", "text_config", "llm_config", "language_config")  # where a multimodal model has its LLM
_HIDDEN = ("hidden_size", "d_model")
_DENSE = ("intermediate_size_mlp", "intermediate_size", "ffn_hidden_size")
_EXPERT = ("moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size")
_EXPERTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_SHARED = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size")
_SHARED_COUNT = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
_LARGEST_BYTES = 16 << 20


class NoExpertsError(ValueError):
    """An operator for mixtures of experts was given a dense model."""


@dataclass(frozen=True)
class Model:
    """Each size is looked up when an operator asks for it, and raises a ValueError if the config lacks it."""

    where: str
    config: dict[str, Any]

    @property
    def hidden(self) -> int:
        return self._required(_HIDDEN)

    @property
    def intermediate(self) -> int:
        """Of the dense MLP, or of an expert where every layer has experts."""
        get = self.config.get
        all_sparse = (
            get("first_k_dense_replace") == 0
            or (get("mlp_only_layers") == [] and get("decoder_sparse_step", 1) == 1)
            or not self._size(_DENSE)
        )
        return self.expert if all_sparse and self._size(_EXPERTS) else self._required(_DENSE)

    @property
    def experts(self) -> int:
        """Routed experts in a layer."""
        if count := self._size(_EXPERTS):
            return count
        raise NoExpertsError(f"{self.where} has no experts: it gives none of {', '.join(_EXPERTS)}")

    @property
    def expert(self) -> int:
        """The intermediate size of one routed expert."""
        return self._required(_EXPERT)

    @property
    def shared_expert(self) -> int:
        """The intermediate size of the shared experts together. With none it is one expert's, or the dense MLP's."""
        count = self._size(_SHARED_COUNT)
        return self._size(_SHARED) or (max(count, 1) * self.expert if self._size(_EXPERTS) else self.intermediate)

    def _size(self, keys: tuple[str, ...]) -> int:
        """The first of these that is given. Configs say null or 0 for a part that the model lacks."""
        for key in keys:
            value = self.config.get(key)
            if isinstance(value, list) and value and all(each == value[0] for each in value):
                value = value[0]  # one for each layer
            if value is None or value == 0:
                continue
            if type(value) not in (int, float) or not value > 0 or value % 1:
                raise ValueError(f"{self.where} has {key} = {json.dumps(value)}; it must be one positive whole number")
            return int(value)
        return 0

    def _required(self, keys: tuple[str, ...]) -> int:
        if size := self._size(keys):
            return size
        raise ValueError(f"{self.where} gives none of {', '.join(keys)}; add it there, or use --shape instead")


def read(path: Path) -> Model:
    """The file, or the `config.json` of a model's folder."""
    file = path.expanduser() / "config.json" if path.expanduser().is_dir() else path.expanduser()
    try:
        with file.open("rb") as stream:
            data = stream.read(_LARGEST_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}") from None
    if len(data) > _LARGEST_BYTES:
        raise ValueError(f"{file} is over {_LARGEST_BYTES >> 20} MiB; --model takes a config.json, not the weights")
    try:
        config = json.loads(data)
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{file} is not a model's config, which is one JSON object")
    where = str(file)
    for key in _NESTED:
        inner = config.get(key)
        # Some configs keep the LLM's sizes at the top, beside a nested part that has none.
        if isinstance(inner, dict) and (inner.keys() & {*_HIDDEN, *_NESTED} or not config.keys() & _DENSE):
            config, where = inner, f"{key} of {where}"
    return Model(where, config)
