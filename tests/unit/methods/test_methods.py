"""Every method's network, without an engine."""

from dataclasses import replace

import peft
import pytest
import torch
from support import equations
from support.launching import SMALL
from support.networks import (
    SIDE_METHODS,
    TEXTS,
    TRAINED_METHODS,
    build_network,
    create_weight_loader,
    get_row_features,
    load_pretrained,
    load_reference_t5,
    pack_rows,
    perturb_parameters,
)

from dist_glue.config.recipes import Recipe
from dist_glue.data.tasks import GLUE
from dist_glue.methods.base import BuildContext
from dist_glue.methods.loading import load_method_class
from dist_glue.methods.peft.lora import LoraLayer
from dist_glue.methods.peft.prompt import Prompt
from dist_glue.methods.side.fisher import FisherNetwork
from dist_glue.models.device_profiles import CPU_PROFILE, GPU_PROFILE
from dist_glue.models.layers import MatrixLayer
from dist_glue.models.linear import Linear
from dist_glue.models.weight_formats import WEIGHT_FORMATS
from dist_glue.models.weight_keys import get_weight_key
from dist_glue.models.weight_loader import WeightLoader
from dist_glue.models.weights import Weights
from dist_glue.objectives.regression import SCALE_WORDS
from dist_glue.objectives.verbalizer import Verbalizer
from dist_glue.planning.tracing import create_fake_mode
from dist_glue.reporting.published import get_published_figures

BASE, LARGE = "google-t5/t5-base", "google-t5/t5-large"  # only their config.json is fetched
WORDS = ("negative", "positive")
SHORT_TEXTS = TEXTS[1:]
EXACT_COUNTS = {
    ("sherl", BASE): 1_907_236,
    ("sherl", LARGE): 4_700_548,
    ("lst", BASE): 3_878_712,
    ("lst", LARGE): 9_057_328,
}
TOLERANCES = {"unipt": 0.05, "mp-ismoe-sherl": 0.1, "mp-ismoe-unipt": 0.1}


@pytest.mark.parametrize(
    ("model", "name"), [(model, name) for model in (BASE, LARGE) for name in get_published_figures([model])]
)
def test_trainable_percent_matches_published_row(model, name):
    weights = Weights(load_pretrained(model).backbone)
    method_class = load_method_class(name)
    method = method_class(**method_class.paper_options).resolve_options(weights.backbone)
    with create_fake_mode():
        network = method.build(
            BuildContext(
                WeightLoader(weights, WEIGHT_FORMATS[method.backbone_bits[0]]),
                Verbalizer(((4,), (5,))),
                paper_init=True,
            )
        )
    count = sum(parameter.numel() for parameter in network.get_trainable_parameters().values())
    percent, published = 100 * count / weights.parameter_count, get_published_figures([model])[name][0]
    assert count == EXACT_COUNTS.get((name, model), count)
    # The table has two decimals, which for bitfit's 0.13 and prompt's 0.03 is coarser than 2%.
    assert percent == pytest.approx(published, rel=TOLERANCES.get(name, 0.02)) or round(percent, 2) == published


@pytest.mark.parametrize("words", [WORDS, SCALE_WORDS], ids=["one position", "two positions"])
@pytest.mark.parametrize("paper_init", [False, True], ids=["default", "paper"])
@pytest.mark.parametrize("name", SIDE_METHODS)
@torch.no_grad()
def test_side_network_matches_reference_equations(tiny_model, name, paper_init, words):
    network, collate_texts = build_network(name, tiny_model, words, options={"width": 16}, paper_init=paper_init)
    features = collate_texts(SHORT_TEXTS)
    actual = perturb_parameters(network, 0.2).eval()(features)
    compute_reference = getattr(equations, f"compute_{name.removeprefix('mp-ismoe-')}")
    states = [
        compute_reference(network, *(part.float() for part in get_row_features(features, row)), paper_init)
        for row in range(len(actual))
    ]
    torch.testing.assert_close(actual, network.head(torch.stack(states)), atol=1e-4, rtol=1e-4)
    assert (actual[0] - actual[1]).abs().max() > 1e-3


@pytest.mark.parametrize("name", [name for name in TRAINED_METHODS if name != "prompt"])
@torch.no_grad()
def test_default_initialization_matches_frozen_model(name):
    network, collate_texts = build_network(name, SMALL, dropout_p=0.1)
    frozen, collate_tokens = build_network("frozen", SMALL, bits=load_method_class(name).backbone_bits[0])
    # Side methods read features that were rounded to bf16.
    tolerance = 0.02 if name in SIDE_METHODS else 1e-5
    torch.testing.assert_close(
        network.eval()(collate_texts(TEXTS)).exp(), frozen(collate_tokens(TEXTS)).exp(), atol=tolerance, rtol=0
    )


def is_unused_at_one_position(key):
    """A single decoder position ignores q, k and the position bias."""
    unused_parts = ("bodies.0.q.", "bodies.0.k.", "positions")
    return key.startswith(("backbone.decoder", "decoder")) and any(part in key for part in unused_parts)


@pytest.mark.parametrize("words", [WORDS, SCALE_WORDS], ids=["one position", "two positions"])
@pytest.mark.parametrize("name", TRAINED_METHODS)
def test_training_changes_exactly_trainable_parameters(tiny_model, name, words):
    options = {"width": 16} if name in SIDE_METHODS else {}
    if name == "mp-ismoe-unipt":
        options["experts"] = 3  # of four, these rows are routed to only three
    network, collate_texts = build_network(name, tiny_model, words, options=options)
    initial = {path: tensor.clone() for path, tensor in network.state_dict().items()}
    trainable = network.get_trainable_parameters()
    optimizer = torch.optim.Adam(trainable.values(), 0.01, eps=1e-12)
    for _ in range(3):
        optimizer.zero_grad()
        (-network(collate_texts(TEXTS))[:, 1].mean()).backward()
        optimizer.step()
    state = network.state_dict()
    changed = {get_weight_key(network, path) for path in state if not torch.equal(state[path], initial[path])}
    assert changed <= trainable.keys()
    # A softmax cancels a key's bias, and UniPT's confidence bias.
    unchanged = {key for key in trainable.keys() - changed if not key.endswith((".k.bias", "coder.b"))}
    assert all(words == WORDS and is_unused_at_one_position(key) for key in unchanged), unchanged


@pytest.mark.parametrize("name", SIDE_METHODS)
def test_side_method_saves_no_backbone_activations(tiny_model, name):
    network, collate_texts = build_network(name, tiny_model)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        features = collate_texts(TEXTS)
    assert not saved
    assert {(states.grad_fn, states.dtype) for states in features.hidden_states.values()} == {(None, torch.bfloat16)}
    frozen = {
        layer.tensor_name for layer in network.modules() if isinstance(layer, Linear) and not layer.weight.requires_grad
    }
    assert all(part.startswith("decoder.block.2.") for part in frozen) and bool(frozen) == name.endswith("sherl")


@pytest.mark.parametrize("name", TRAINED_METHODS)
def test_modules_and_gradients_have_same_order_for_any_rows(tiny_model, name):
    """ZeRO's collective calls follow this order, and each rank has other rows."""
    network, collate_texts = build_network(name, tiny_model, SCALE_WORDS, dropout_p=0.1)
    events = []
    for key, module in network.named_modules():
        module.register_forward_pre_hook(lambda *_, key=key: events.append(key))
    for key, parameter in network.get_trainable_parameters().items():
        parameter.register_post_accumulate_grad_hook(lambda _, key=key: events.append(key))
    for texts in (TEXTS, TEXTS[-1:]):
        network(collate_texts(texts)).sum().backward()
    assert events[: len(events) // 2] == events[len(events) // 2 :]


@pytest.mark.parametrize("name", SIDE_METHODS)
def test_all_zero_features_give_finite_gradients(tiny_model, name):
    network, collate_texts = build_network(name, tiny_model)
    features = collate_texts(TEXTS[-1:])
    zeros = {name: torch.zeros_like(states) for name, states in features.hidden_states.items()}
    network(replace(features, hidden_states=zeros)).sum().backward()
    assert all(p.grad.isfinite().all() for p in network.get_trainable_parameters().values() if p.grad is not None)


@pytest.mark.parametrize("name", [*TRAINED_METHODS, "frozen"])
@torch.no_grad()
def test_row_output_is_independent_of_batch(tiny_v11_model, name):
    network, collate_texts = build_network(
        name, tiny_v11_model, SCALE_WORDS, options={"width": 16} if name in SIDE_METHODS else {}
    )
    batched = perturb_parameters(network).eval()(collate_texts(TEXTS))
    unbatched = torch.cat([network(collate_texts([text])) for text in TEXTS])
    torch.testing.assert_close(batched, unbatched, atol=5e-3 if name in SIDE_METHODS else 1e-4, rtol=0)


@pytest.mark.parametrize("texts", [TEXTS, TEXTS[:1] + SHORT_TEXTS * 12], ids=["one bucket", "two buckets"])
@pytest.mark.parametrize("name", TRAINED_METHODS)
def test_rounded_shapes_match_gradients_of_exact_shapes(tiny_model, name, texts):
    def compute_gradients(profile):
        network, collate_texts = build_network(name, tiny_model, SCALE_WORDS, profile=profile)
        batch = collate_texts(texts)
        perturb_parameters(network)(batch)[: len(texts), 3].mean().backward()
        return batch.layout.shape, torch.cat([p.grad.flatten() for p in network.parameters() if p.grad is not None])

    (shape, actual), (_, expected) = compute_gradients(GPU_PROFILE), compute_gradients(CPU_PROFILE)
    assert shape.is_padded and len(shape.buckets) == 1 + (texts is not TEXTS)
    assert (actual - expected).norm() < (1e-2 if name in SIDE_METHODS else 1e-4) * expected.norm()  # bf16 features


@pytest.mark.parametrize("name", ["full", "lora", "adapter", "bitfit", "prompt"])
def test_checkpointing_preserves_gradients_with_dropout(tiny_model, name):
    def compute_gradients(checkpointing):
        network, collate_texts = build_network(name, tiny_model, dropout_p=0.1, checkpointing=checkpointing)
        perturb_parameters(network)(collate_texts(TEXTS))[:, 0].sum().backward()
        return [parameter.grad for parameter in network.get_trainable_parameters().values()]

    torch.testing.assert_close(compute_gradients(True), compute_gradients(False))


def test_lora_matches_peft_in_output_and_gradients(tiny_model):
    network, _ = build_network("lora", tiny_model, options={"rank": 4, "alpha": 8})
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=["q", "v"])
    reference = peft.get_peft_model(load_reference_t5(tiny_model), config)
    pairs = []
    for layer in (layer for layer in network.modules() if isinstance(layer, LoraLayer)):
        reference_layer = reference.base_model.model.get_submodule(layer.base_layer.tensor_name)
        torch.nn.init.normal_(layer.lora_B, std=0.1)
        pairs.append((layer.lora_A, reference_layer.lora_A["default"].weight))
        pairs.append((layer.lora_B, reference_layer.lora_B["default"].weight))
    for parameter, reference_parameter in pairs:
        reference_parameter.data.copy_(parameter)
    row = load_pretrained(tiny_model).tokenizer(TEXTS[1]).input_ids
    actual = network(pack_rows([row]))[0]
    logits = reference(input_ids=torch.tensor([row]), decoder_input_ids=torch.tensor([[0]])).logits[0, 0]
    expected = logits[network.head.token_ids].log_softmax(0)
    torch.testing.assert_close(actual, expected)
    (actual[0] + expected[0]).backward()
    assert len(pairs) == 2 * 2 * 9
    for parameter, reference_parameter in pairs:
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        torch.testing.assert_close(gradient, reference_parameter.grad, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("profile", [CPU_PROFILE, GPU_PROFILE], ids=["exact", "padded"])
@pytest.mark.parametrize("words", [WORDS, SCALE_WORDS], ids=["one position", "two positions"])
def test_fisher_scores_equal_sum_over_single_examples(tiny_model, words, profile):
    full, collate_texts = build_network("full", tiny_model, words, profile=profile)
    verbalizer = Verbalizer.from_words(words, load_pretrained(tiny_model).tokenizer, True)
    network = FisherNetwork(BuildContext(create_weight_loader(tiny_model, 16), verbalizer), torch.clone)
    network(collate_texts(SHORT_TEXTS))[: len(SHORT_TEXTS), -1].sum().backward()
    layers = [layer for layer in full.modules() if isinstance(layer, Linear)]
    expected = {layer.tensor_name: 0 for layer in layers}
    for text in SHORT_TEXTS:
        loss = full(collate_texts([text]))[0, -1]
        gradients = torch.autograd.grad(loss, [layer.weight for layer in layers], materialize_grads=True)
        for layer, gradient in zip(layers, gradients, strict=True):
            expected[layer.tensor_name] += gradient.square()
    scores = network.factory.scores
    torch.testing.assert_close({name: scores.matrices[name] for name in expected}, expected, rtol=1e-3, atol=1e-7)
    assert scores.compute_row_scores("shared", None).min() > 0
    name, columns = layers[0].tensor_name, torch.tensor([1, 5])
    torch.testing.assert_close(scores.compute_row_scores(name, columns), expected[name][:, columns].sum(1))


@pytest.mark.parametrize("name", ["unipt", "mp-ismoe-unipt"])
@torch.no_grad()
def test_unipt_output_is_independent_of_projection_scale(tiny_model, name):
    """The output norm bounds what one step of the projection can do to the logits."""
    network, collate_texts = build_network(name, tiny_model, paper_init=True)
    expected = perturb_parameters(network).eval()(collate_texts(TEXTS))
    for parameter in network.output.up.parameters():
        parameter *= 100
    torch.testing.assert_close(network(collate_texts(TEXTS)), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("input_dropout", [False, True])
def test_lst_input_has_dropout_only_on_request(tiny_model, input_dropout):
    network, collate_texts = build_network("lst", tiny_model, options={"input_dropout": input_dropout}, dropout_p=0.5)
    ladder, inputs = network.ladders["encoder"], []
    ladder.gate_logits.data.fill_(100)  # the first block then reads the input alone
    ladder.blocks[0].register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    network(collate_texts(TEXTS))
    assert (inputs[0] == 0).float().mean() == pytest.approx(0.5 * input_dropout, abs=0.1)


def test_prompt_head_steps_at_its_own_learning_rate(tiny_model):
    pretrained, objective = load_pretrained(tiny_model), GLUE["stsb"].objective

    def build_head(learning_rate):
        recipe = Recipe("words", False, 64, "longest", 4, 1, 1, 0, learning_rate, 0.0, False, 16, "fp32", False)
        method, loader = Prompt(head_lr=0.1), create_weight_loader(tiny_model, 16)
        return method.build(method.create_context(loader, objective, pretrained.tokenizer, recipe, torch.float32)).head

    states, heads = torch.randn(3, 2, pretrained.backbone.hidden_size), {rate: build_head(rate) for rate in (0.3, 10)}
    initial = heads[10](states)
    for learning_rate, head in heads.items():
        head(states)[:, 3].sum().backward()
        torch.optim.Adam(head.parameters(), learning_rate, eps=1e-20).step()
    torch.testing.assert_close(heads[0.3](states), heads[10](states), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(heads[10](states), initial, atol=1e-2)
    copy = build_head(1.0)
    with torch.no_grad():
        copy.copy_rows(heads[10], list(range(26)), list(range(26)))
    torch.testing.assert_close(copy(states), heads[10](states), atol=1e-4, rtol=1e-4)


def test_quantized_backbone_holds_no_float_matrix(tiny_model):
    network, _ = build_network("frozen", tiny_model, bits=8)
    matrices = [layer for layer in network.modules() if isinstance(layer, MatrixLayer)]
    assert {layer.weight.dtype for layer in matrices} == {torch.uint8}
    byte_count = sum(tensor.nbytes for tensor in network.model.state_dict().values())
    assert byte_count == create_weight_loader(tiny_model, 8).backbone_bytes


@pytest.mark.parametrize(
    ("name", "model", "expected"),
    [
        ("lst", BASE, (1, 2, 3, 5, 6, 7, 9, 10, 11)),
        ("unipt", LARGE, tuple(range(1, 24, 2))),
        ("sherl", LARGE, (*range(1, 22, 2), 22, 23)),
    ],
)
def test_default_taps_match_published_ones(name, model, expected):
    taps = load_method_class(name)().get_taps(load_pretrained(model).backbone)
    assert taps == {"encoder": expected, "decoder": expected}
