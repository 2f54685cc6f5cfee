"""A sharded model whose index lists a file that doesn't exist."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from dist_glue.errors import UserError
from dist_glue.models.loading import PretrainedWeights


def test_missing_head_shard_raises_user_error(tiny_v11_model, tmp_path):
    model = shutil.copytree(tiny_v11_model, tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    (model / "model.safetensors").unlink()
    del tensors["lm_head.weight"]
    save_file(tensors, model / "body.safetensors")
    weight_map = dict.fromkeys(tensors, "body.safetensors") | {"lm_head.weight": "head.safetensors"}
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(UserError, match=r"has no shard head\.safetensors"):
        PretrainedWeights(str(model)).load_tensor("shared")
