"""Backbones other than T5, against transformers' own forward pass."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.networks import CPU, TRAINED_METHODS, build_linear_network, load_pretrained, perturb_parameters
from support.tiny_backbones import FAMILIES, MAIN_FAMILIES, save_tiny_backbone

from dist_glue.data.tasks import GLUE
from dist_glue.errors import UserError
from dist_glue.models.auto.layers import AffineLayer
from dist_glue.models.device_profiles import GPU_PROFILE
from dist_glue.models.factory import LayerFactory
from dist_glue.models.loading import PretrainedWeights
from dist_glue.models.pooled_outputs import compute_pooled_outputs, pack_rows
from dist_glue.models.weight_loader import WeightLoader

TASK = GLUE["rte"]
PAIRS = [
    ("the cat runs under the green moon , never loud", "a dog sleeps"),
    ("a dog runs under the loud green river", "the film was good"),
    ("bad cat", "good"),
]
COLUMNS = tuple(map(list, zip(*PAIRS, strict=True)))
CAUSAL_FAMILIES = ("llama", "mixtral", "gpt2", "gpt_neox", "opt", "qwen3", "gemma3_text", "falcon")


def run_reference(directory, pair):
    """Return transformers' output for one unpadded pair."""
    model = transformers.AutoModel.from_pretrained(directory).eval()
    has_token_types = getattr(model.config, "type_vocab_size", 0) > 1
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    if len(tokenizer(*pair).input_ids) == len(tokenizer(" ".join(pair), add_special_tokens=False).input_ids):
        pair = (" </s> ".join(pair),)
    inputs = tokenizer(*pair, return_tensors="pt", return_token_type_ids=has_token_types)
    with torch.no_grad():
        return model(**inputs, output_hidden_states=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_taps_and_pooled_output_match_transformers(create_tiny_backbone, family):
    pretrained = load_pretrained(directory := create_tiny_backbone(family))
    dataset, taps = pretrained.encode_texts(TASK, COLUMNS, 64, "longest"), []
    model = pretrained.backbone.build_model(LayerFactory(WeightLoader(pretrained)), dropout_p=0.1).eval()
    with torch.no_grad():
        pooled = model([pack_rows(dataset, np.arange(3), CPU)], None, lambda *args: taps.append(args[2][0]))
        taps[-1] = model.final_norm(taps[-1])  # transformers reports the last block's output after this norm
    torch.testing.assert_close(compute_pooled_outputs(pretrained, dataset, CPU), pooled[:, 0], atol=1e-5, rtol=0)
    for row, pair in enumerate(PAIRS):
        expected, tokens = run_reference(directory, pair), slice(dataset.starts[row], dataset.lengths.cumsum()[row])
        torch.testing.assert_close(
            torch.stack(taps)[:, tokens], torch.cat(expected.hidden_states), atol=1e-5, rtol=1e-5
        )
        output = expected.last_hidden_state[0]
        expected_pooled = output[-1] if family in CAUSAL_FAMILIES else output.mean(0)
        torch.testing.assert_close(pooled[row, 0], expected_pooled, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("family", "method"),
    [
        *((family, method) for family in MAIN_FAMILIES for method in TRAINED_METHODS),
        *(
            (family, method)
            for family in FAMILIES
            if family not in MAIN_FAMILIES
            for method in ("sherl", "lora", "full")
        ),
    ],
)
def test_row_is_independent_of_batch_and_every_parameter_gets_a_gradient(create_tiny_backbone, family, method):
    arguments = (method, create_tiny_backbone(family), TASK, {"length": 5} if method == "prompt" else {})
    network, collate_pairs = build_linear_network(*arguments)
    _, collate_rounded = build_linear_network(*arguments, profile=GPU_PROFILE)
    output = perturb_parameters(network).eval()(collate_pairs(PAIRS))
    alone = torch.cat([network(collate_pairs([pair])) for pair in PAIRS])
    tolerance = 2e-2 if arguments[0] not in ("lora", "adapter", "bitfit", "prompt", "full") else 1e-4  # bf16 features
    torch.testing.assert_close(output, alone, atol=tolerance, rtol=0)
    torch.testing.assert_close(output, network(collate_rounded(PAIRS))[:3], atol=tolerance, rtol=0)
    assert (output - output[0]).abs().max() > 1e-3
    output[:, 0].sum().backward()
    assert [key for key, parameter in network.get_trainable_parameters().items() if parameter.grad is None] == []


@pytest.mark.parametrize("family", FAMILIES)
def test_only_attention_runs_for_each_bucket(create_tiny_backbone, family):
    pretrained = load_pretrained(create_tiny_backbone(family))
    batch, shapes = pack_rows(pretrained.encode_texts(TASK, COLUMNS, 64, "longest"), np.arange(3), CPU), []
    model = pretrained.backbone.build_model(LayerFactory(WeightLoader(pretrained)), dropout_p=0.0)
    attention_name = pretrained.backbone.architecture.attention_names[0]
    for name, module in model.blocks[0].block.named_modules():
        if "Norm" in type(module).__name__ and not name.startswith(f"{attention_name}."):
            module.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape[:-1]))
    first_linear = pretrained.backbone.linear_names[0]
    (layer,) = (
        module for module in model.modules() if isinstance(module, AffineLayer) and module.tensor_name == first_linear
    )
    compute_terms = layer.compute_terms
    layer.compute_terms = lambda x: shapes.append(x.shape[:-1]) or compute_terms(x)
    model([batch], None)
    assert len(batch.layout.shape.buckets) > 1
    assert {shape.numel() for shape in shapes} == {batch.layout.token_count}


@pytest.mark.parametrize("family", MAIN_FAMILIES)
@pytest.mark.parametrize("method", ["lora", "full"])
def test_gradient_of_a_batch_is_the_sum_over_its_rows(create_tiny_backbone, family, method):
    network, collate_pairs = build_linear_network(method, create_tiny_backbone(family), TASK, {})
    parameters = list(perturb_parameters(network).eval().get_trainable_parameters().values())
    packed = network(collate_pairs(PAIRS))[:, 0].sum()
    alone = sum(network(collate_pairs([pair]))[0, 0] for pair in PAIRS)
    torch.testing.assert_close(
        torch.autograd.grad(packed, parameters), torch.autograd.grad(alone, parameters), atol=1e-3, rtol=1e-3
    )


def mix_previous_tokens(hidden_states, attention_mask):
    return hidden_states + 0.5 * hidden_states.cumsum(1)


def read_mask(hidden_states, attention_mask):
    return hidden_states if attention_mask is None else hidden_states * attention_mask.new_ones(())


@pytest.mark.parametrize("transform_input", [mix_previous_tokens, read_mask])
def test_block_that_cannot_be_packed_runs_for_each_bucket(tmp_path, monkeypatch, transform_input):
    layer_class = transformers.models.bert.modeling_bert.BertLayer
    original_forward = layer_class.forward

    def forward(self, hidden_states, attention_mask, *args, **kwargs):
        return original_forward(self, transform_input(hidden_states, attention_mask), attention_mask, *args, **kwargs)

    monkeypatch.setattr(layer_class, "forward", forward)
    pretrained = PretrainedWeights(directory := save_tiny_backbone(tmp_path, "bert"))
    assert set(pretrained.backbone.architecture.attention_names) == {""}
    dataset = pretrained.encode_texts(TASK, COLUMNS, 64, "longest")
    expected = torch.stack([run_reference(directory, pair).last_hidden_state[0].mean(0) for pair in PAIRS])
    torch.testing.assert_close(compute_pooled_outputs(pretrained, dataset, CPU), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("family", "lora_targets", "adapter_targets"),
    [
        ("bert", ["attention.self.query", "attention.self.value"], ["attention.output.dense", "output.dense"]),
        ("llama", ["self_attn.q_proj", "self_attn.v_proj"], ["mlp.down_proj", "self_attn.o_proj"]),
        ("modernbert", ["attn.Wqkv"], ["attn.Wo", "mlp.Wo"]),
    ],
)
def test_lora_and_adapter_targets(create_tiny_backbone, family, lora_targets, adapter_targets):
    backbone = load_pretrained(create_tiny_backbone(family)).backbone
    prefix = backbone.architecture.block_names[1] + "."
    names = sorted(name.removeprefix(prefix) for name in backbone.tensor_shapes if name.startswith(prefix))
    assert [name for name in names if backbone.is_lora_target(prefix + name)] == lora_targets
    assert [name for name in names if backbone.is_adapter_target(prefix + name)] == adapter_targets


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda states: states[0]),
        ({"pooling_mode_max_tokens": True}, lambda states: states.amax(0)),
        ({"pooling_mode": "lasttoken"}, lambda states: states[-1]),
    ],
)
def test_sentence_transformers_directory_sets_pooling_and_length(create_tiny_backbone, tmp_path, pooling, pool):
    directory = Path(shutil.copytree(create_tiny_backbone("bert"), tmp_path / "model"))
    (directory / "1_Pooling").mkdir()
    (directory / "1_Pooling/config.json").write_text(json.dumps(pooling))
    (directory / "modules.json").write_text('[{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]')
    (directory / "sentence_bert_config.json").write_text('{"max_seq_length": 40, "do_lower_case": true}')
    pretrained = PretrainedWeights(str(directory))
    dataset = pretrained.encode_texts(TASK, tuple([text.upper() for text in texts] for texts in COLUMNS), 40, "longest")
    expected = torch.stack([pool(run_reference(directory, pair).last_hidden_state[0]) for pair in PAIRS])
    torch.testing.assert_close(compute_pooled_outputs(pretrained, dataset, CPU), expected, atol=1e-5, rtol=0)
    assert pretrained.backbone.default_max_length == 40
    assert pretrained.fingerprint != load_pretrained(create_tiny_backbone("bert")).fingerprint


@pytest.mark.parametrize(("family", "position_count"), [("bert", 160), ("roberta", 158), ("gpt2", 160)])
def test_longest_input_fits_the_position_embedding(create_tiny_backbone, family, position_count):
    pretrained = load_pretrained(create_tiny_backbone(family))
    assert pretrained.backbone.position_count == position_count
    dataset = pretrained.encode_texts(TASK, (["cat " * 300], ["dog " * 300]), position_count, "longest")
    assert dataset.lengths.tolist() == [position_count]
    assert compute_pooled_outputs(pretrained, dataset, CPU).isfinite().all()


def test_checkpoint_of_a_task_model_with_old_names_loads(tmp_path):
    directory = save_tiny_backbone(tmp_path, "bert", transformers.AutoModelForMaskedLM)
    tensors = load_file(tmp_path / "model.safetensors")
    renamed = {key.replace("LayerNorm.weight", "LayerNorm.gamma"): tensor.clone() for key, tensor in tensors.items()}
    (tmp_path / "model.safetensors").unlink()
    save_file(renamed, tmp_path / "model.safetensors")
    loaded = PretrainedWeights(directory).load_tensor("embeddings.LayerNorm")
    assert torch.equal(loaded, renamed["bert.embeddings.LayerNorm.gamma"])


def test_real_model_matches_transformers():
    pretrained = load_pretrained(name := "sentence-transformers/all-MiniLM-L6-v2")
    dataset = pretrained.encode_texts(TASK, COLUMNS, 64, "longest")
    expected = torch.stack([run_reference(name, pair).last_hidden_state[0].mean(0) for pair in PAIRS])
    torch.testing.assert_close(compute_pooled_outputs(pretrained, dataset, CPU), expected, atol=5e-3, rtol=0)
    assert (pretrained.backbone.default_max_length, pretrained.backbone.position_count) == (256, 512)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"model_type": "bart"}, "encoder-decoder"),
        ({"model_type": "vit"}, "not a text-only model"),
        ({"model_type": "clip"}, "not a text-only model"),
        ({"model_type": "newer"}, "doesn't know that type"),
        ({"model_type": "own", "auto_map": {"AutoModel": "own.Model"}}, "own code, which is never run"),
        ({"model_type": "bert", "quantization_config": {"quant_method": "gptq"}}, "quantized"),
        ({"model_type": "fnet"}, "attention mask"),
        ({"model_type": "convbert", "hidden_size": 48, "embedding_size": 48}, "padding changes its output"),
        ({"model_type": "bert", "hidden_size": 33}, "ValueError"),
    ],
)
def test_unsupported_model_is_rejected_from_its_configuration(tmp_path, fields, reason):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(UserError, match=f"can't be a backbone: .*{reason}") as error:
        PretrainedWeights(str(tmp_path))
    assert "\n" not in str(error.value)


def test_repository_code_is_not_run_for_a_known_type(create_tiny_backbone, tmp_path):
    directory = Path(shutil.copytree(create_tiny_backbone("bert"), tmp_path / "model"))
    (directory / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "own.Config", "AutoModel": "own.Model", "AutoTokenizer": ["own.Tokenizer", None]}
    for path in (directory / "config.json", directory / "tokenizer_config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": auto_map}))
    pretrained = PretrainedWeights(str(directory))
    assert compute_pooled_outputs(pretrained, pretrained.encode_texts(TASK, COLUMNS, 64, "longest"), CPU).shape == (
        3,
        32,
    )
    assert not (tmp_path / "ran").exists()
