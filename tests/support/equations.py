"""Reference implementations of the side networks, which follow the papers' equations for one token and tap at a time.

A row is its encoder taps [taps, tokens, hidden_size] and its decoder taps [taps, positions, hidden_size]. Each
`compute_<method>` returns the head's input, [positions, hidden_size]. Single letters are the papers' symbols.
"""

import torch
import torch.nn.functional as F
from transformers.models.t5.modeling_t5 import T5Attention


def compute_rms(x):
    return x.square().mean(-1, keepdim=True).sqrt()


def apply_norm(layer, x):
    return layer.weight * x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


def apply_tap_linear(layer, tap_index, x):
    return x @ layer.weight[tap_index] + layer.bias[tap_index, 0]


def get_float_weight(layer):
    return layer.weight_format.dequantize(layer.stored_weight).float()


def apply_linear(layer, x):
    return x @ get_float_weight(layer).T


def apply_attention(layer, queries, keys, bias=None):
    projections = apply_linear(layer.q, queries), apply_linear(layer.k, keys), apply_linear(layer.v, keys)
    heads = zip(*(projection.chunk(layer.num_heads, -1) for projection in projections), strict=True)
    outputs = [(q @ k.T + (0 if bias is None else bias[head])).softmax(-1) @ v for head, (q, k, v) in enumerate(heads)]
    return apply_linear(layer.o, torch.cat(outputs, -1))


def apply_t5_block(block, position_bias, x, encoder_output=None):
    relative_position = torch.arange(len(x)) - torch.arange(len(x))[:, None]
    buckets = T5Attention._relative_position_bucket(relative_position, bidirectional=encoder_output is None)
    bias = get_float_weight(position_bias.embedding)[buckets].permute(2, 0, 1)
    if encoder_output is not None:
        bias = bias.masked_fill(relative_position > 0, -torch.inf)
    normalized = apply_norm(block.norms[0], x)
    x = x + apply_attention(block.sublayers[0], normalized, normalized, bias)
    if encoder_output is not None:
        x = x + apply_attention(block.sublayers[1], apply_norm(block.norms[1], x), encoder_output)
    feed_forward, normalized = block.sublayers[-1], apply_norm(block.norms[-1], x)
    return x + apply_linear(feed_forward.wo, apply_linear(feed_forward.wi, normalized).relu())


def apply_mixture(mixture, apply_expert, tap_index, x, encoder_taps):
    """One token through the single expert, or through ISMoE's routing."""
    if not hasattr(mixture, "router"):
        return apply_expert(mixture.expert, tap_index, x)
    h = apply_norm(mixture.input_norm, encoder_taps[-1]).mean(0)
    c = torch.stack([h @ r for r in mixture.expert_embeddings]).softmax(0)
    scores = (apply_tap_linear(mixture.router, tap_index, x).softmax(0) + c) / 2
    selected = scores.argsort(descending=True)[: mixture.top_k]
    pairs = zip(scores[selected].softmax(0), selected, strict=True)
    return sum(weight * apply_expert(mixture.experts[index], tap_index, x) for weight, index in pairs)


def apply_gated_expert(layer, tap_index, u):
    return (apply_tap_linear(layer.value, tap_index, u) + u) * apply_tap_linear(layer.gate, tap_index, u).sigmoid()


def apply_residual_expert(layer, tap_index, x):
    return x + apply_tap_linear(layer.linear, tap_index, x).relu()


def consolidate_taps(module, x, encoder_taps, paper_init):
    u = [
        apply_tap_linear(module.down, i, tap if paper_init else tap / compute_rms(tap)).relu()
        for i, tap in enumerate(x)
    ]
    *h, last = [apply_mixture(module.gated, apply_gated_expert, i, ui, encoder_taps) for i, ui in enumerate(u)]
    r = [sum(F.cosine_similarity(hi, hj, 0).relu() for hj in h) for hi in h]
    a = [module.tap_scorer(hi * last).relu() / ri for hi, ri in zip(h, r, strict=True)]
    update = module.up((sum(ai / (sum(a) + 1e-6) * hi for ai, hi in zip(a, h, strict=True)) + last).relu())
    if paper_init:
        return update + torch.tanh(module.residual_gate / 0.1) * x[-1]
    return update * compute_rms(x[-1]) + (1 + module.residual_gate) * x[-1]


def compute_sherl(network, encoder_taps, decoder_taps, paper_init):
    def consolidate_stack(name, taps):
        module = network.consolidations[name]
        return torch.stack([consolidate_taps(module, token, encoder_taps, paper_init) for token in taps.unbind(1)])

    encoder_output = apply_norm(network.norms["encoder"], consolidate_stack("encoder", encoder_taps))
    states = consolidate_stack("decoder", decoder_taps[:-1])
    states = apply_t5_block(network.last_block, network.context_builder, states, encoder_output)
    return apply_norm(network.norms["decoder"], states)


def apply_side_output(output, states, decoder_taps, paper_init):
    if paper_init:
        return apply_norm(output.norm, output.up(states)) if output.norm else output.up(states)
    return apply_norm(output.norm, decoder_taps[-1] + output.up(states) * compute_rms(decoder_taps[-1]))


def compute_lst(network, encoder_taps, decoder_taps, paper_init):
    def apply_ladder(ladder, x, encoder_output=None):
        s = apply_tap_linear(ladder.down, 0, x[0])
        for i, (block_index, block) in enumerate(zip(ladder.block_indices, ladder.blocks, strict=True), 1):
            mu = torch.sigmoid(ladder.gate_logits[block_index] / 0.1)
            gated = mu * s + (1 - mu) * apply_tap_linear(ladder.down, i, x[i])
            s = apply_t5_block(block, ladder.context_builder, gated, encoder_output)
        return apply_norm(ladder.norm, s)

    encoder_output = apply_ladder(network.ladders["encoder"], encoder_taps)
    states = apply_ladder(network.ladders["decoder"], decoder_taps, encoder_output)
    return apply_side_output(network.output, states, decoder_taps, paper_init)


def compute_interaction(query, values):
    m = torch.stack([(query @ value).relu() for value in values])
    return (m / (m.sum() + 1e-8)) @ values


def compute_unipt(network, encoder_taps, decoder_taps, paper_init):
    def attend_to_encoder(module, i, token, encoder_output):
        y = apply_tap_linear(module.projection, i, compute_interaction(token, encoder_output))
        return token + F.layer_norm(y, y.shape, module.norm_weight[i, 0], module.norm_bias[i, 0])

    def aggregate_taps(module, x, encoder_output=None):
        f, is_causal = [], encoder_output is not None
        for i, tap in enumerate(x):
            y = apply_tap_linear(module.down, i, tap)
            y = F.layer_norm(y, y.shape[-1:], module.tap_norm_weight[i, 0], module.tap_norm_bias[i, 0])
            if module.experts:
                y = torch.stack([apply_mixture(module.experts, apply_residual_expert, i, t, encoder_taps) for t in y])
            if is_causal and i < len(x) - 1:
                y = torch.stack([attend_to_encoder(module.cross_attention, i, t, encoder_output) for t in y])
            f.append(y)
        *early, last = f
        tokens = []
        for t in range(len(last)):
            visible = slice(t + 1 if is_causal else None)
            g = [compute_interaction(last[t], fi[visible]) + fi[t] for fi in early]
            means = [last[visible].mean(0) * fi[visible].mean(0) for fi in early]
            c = torch.cat([module.confidence_weight @ mean + module.confidence_bias for mean in means]).softmax(0)
            tokens.append(last[t] + module.norm(module.projection(sum(ci * gi for ci, gi in zip(c, g, strict=True)))))
        return torch.stack(tokens)

    encoder_output = aggregate_taps(network.aggregations["encoder"], encoder_taps)
    states = aggregate_taps(network.aggregations["decoder"], decoder_taps, encoder_output)
    assert network.output.norm.weight.requires_grad
    return apply_side_output(network.output, states.relu(), decoder_taps, paper_init)
