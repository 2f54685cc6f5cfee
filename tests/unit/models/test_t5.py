"""Our T5 forward pass, compared with transformers'."""

from functools import partial

import pytest
import torch
from support.launching import SMALL
from support.networks import TEXTS, create_layout, create_weight_loader, load_pretrained, load_reference_t5, pack_rows
from transformers.models.t5.modeling_t5 import T5Attention

from benchmarks.operations import OperationCounter
from dist_glue.data.tasks import GLUE
from dist_glue.models.backbone import PruningConfig
from dist_glue.models.factory import LayerFactory
from dist_glue.models.linear import apply_linears
from dist_glue.objectives.verbalizer import VerbalizerHead


def build_model(name):
    factory = LayerFactory(create_weight_loader(name, bits=32))
    return factory.backbone.build_model(factory, dropout_p=0.1).eval()


def compute_final_states(model, rows, output_prefix):
    return model([pack_rows(rows)], torch.tensor(output_prefix))


@pytest.mark.parametrize("name", [SMALL, "google/flan-t5-small"])
@torch.no_grad()
def test_logits_match_transformers_in_any_batch(name):
    pretrained, reference, model = load_pretrained(name), load_reference_t5(name), build_model(name)
    head = pretrained.load_tensor(pretrained.head_name) * pretrained.backbone.language_head.input_scale
    rows = pretrained.tokenizer(TEXTS).input_ids
    assert pretrained.parameter_count == reference.num_parameters()
    for prefix in ([0], [0, 3]):
        for row, batched in zip(rows, compute_final_states(model, rows, prefix) @ head.T, strict=True):
            expected = reference(torch.tensor([row]), decoder_input_ids=torch.tensor([prefix])).logits[0]
            unbatched = compute_final_states(model, [row], prefix)[0] @ head.T
            assert (batched - expected).abs().max() < 1e-4
            assert (batched - unbatched).abs().max() < 1e-4


@torch.no_grad()
def test_position_buckets_match_transformers_at_every_distance(tiny_model):
    position_bias = build_model(tiny_model).encoder.position_bias
    relative_position = torch.arange(600) - torch.arange(600)[:, None]
    expected = position_bias.embedding(T5Attention._relative_position_bucket(relative_position)).permute(2, 0, 1)
    assert torch.equal(position_bias.create_encoder_context(create_layout([600])).biases[0][0], expected)


@torch.no_grad()
def test_two_position_head_matches_transformers():
    pretrained, reference = load_pretrained(SMALL), load_reference_t5(SMALL)
    verbalizer = GLUE["stsb"].objective.create_verbalizer(pretrained.tokenizer)
    load_rows, prefix = partial(pretrained.load_rows, pretrained.head_name), verbalizer.get_output_prefix(0)
    head = VerbalizerHead(
        verbalizer, load_rows, pretrained.backbone.language_head.input_scale, torch.clone, trainable=False
    )
    row = pretrained.tokenizer("stsb sentence1: A man cooks rice. sentence2: A man is making dinner.").input_ids
    actual = head(compute_final_states(build_model(SMALL), [row], prefix))[0].exp()
    probabilities = reference(torch.tensor([row]), decoder_input_ids=torch.tensor([prefix])).logits[0].softmax(-1)
    expected = torch.stack([probabilities[range(len(ids)), ids].prod() for ids in verbalizer.label_token_ids])
    assert sum(len(ids) == 2 for ids in verbalizer.label_token_ids) == 24
    assert actual.sum() == pytest.approx(1, abs=1e-5)
    assert (actual - expected / expected.sum()).abs().max() < 1e-3  # the head normalizes over the labels only


def test_qkv_projections_are_one_matmul(tiny_model):
    factory = LayerFactory(create_weight_loader(tiny_model, bits=16))
    attention, x = factory.backbone.build_block(factory, "encoder", 0, 0.0).sublayers[0], torch.randn(5, 32)
    with OperationCounter() as counter:
        fused = apply_linears([attention.q, attention.k, attention.v], x)
    assert counter.counts["mm"] == 1
    torch.testing.assert_close(fused, torch.cat([attention.q(x), attention.k(x), attention.v(x)], -1))


def select_top(values, count):
    return values.topk(count).indices.sort().values


def test_chained_pruning_passes_through_every_block_and_ranks_over_kept_columns(tiny_model):
    pretrained = load_pretrained(tiny_model)
    scores = {name: torch.rand(shape) for name, shape in pretrained.tensor_shapes.items()} | {
        "shared": torch.rand(32, 1)
    }

    def compute_row_scores(name, columns):
        return scores[name][:, slice(None) if columns is None else columns].sum(1)

    pruning = PruningConfig({"encoder": (2,), "decoder": (2,)}, True, compute_row_scores)
    pruned = pretrained.backbone.prune(pretrained, 8, pruning)
    columns, expected = select_top(scores["shared"][:, 0], 8), {}
    for stack_name in ("encoder", "decoder"):
        for block_index in range(3):
            for sublayer in pretrained.backbone.config.list_sublayers(stack_name, block_index):
                expected[sublayer.norm_name] = pretrained.load_tensor(sublayer.norm_name)[columns]
                for names in (sublayer.input_names, [sublayer.output_name]):
                    product = torch.stack([compute_row_scores(name, columns) for name in names]).prod(0)
                    rows = select_top(product, len(product) // 4)
                    expected |= {name: pretrained.load_tensor(name)[rows][:, columns] for name in names}
                    columns = rows
        name = f"{stack_name}.final_layer_norm"
        expected[name] = pretrained.load_tensor(name)[columns]
    torch.testing.assert_close({name: pruned.load_tensor(name) for name in expected}, expected, rtol=0, atol=0)


def test_pruning_keeps_top_rows_and_predecessor_columns(tiny_model):
    pretrained = load_pretrained(tiny_model)
    shapes = pretrained.tensor_shapes
    scores = {name: torch.rand(32 if name == "shared" else shape[0]) for name, shape in shapes.items()}
    pruning = PruningConfig({"encoder": (0, 1, 2), "decoder": (0, 1, 2)}, False, lambda name, _: scores[name])
    pruned = pretrained.backbone.prune(pretrained, 8, pruning)
    attention, feed_forward = "encoder.block.0.layer.0.SelfAttention", "encoder.block.0.layer.1.DenseReluDense"
    input_indices, output_indices = select_top(scores["shared"], 8), select_top(scores[f"{attention}.o"], 8)
    qkv_scores = (scores[f"{attention}.q"] * scores[f"{attention}.k"] * scores[f"{attention}.v"]).view(4, 8)
    inner_indices = torch.cat([8 * head + select_top(qkv_scores[head], 2) for head in range(4)])
    for name, rows, columns in [
        (f"{attention}.k", inner_indices, input_indices),
        (f"{attention}.o", output_indices, inner_indices),
        (f"{feed_forward}.wi", select_top(scores[f"{feed_forward}.wi"], 16), output_indices),
    ]:
        assert torch.equal(pruned.load_tensor(name), pretrained.load_tensor(name)[rows][:, columns])
    norm_name = "encoder.block.0.layer.1.layer_norm"
    assert torch.equal(pruned.load_tensor(norm_name), pretrained.load_tensor(norm_name)[output_indices])
