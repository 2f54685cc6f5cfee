"""Tiny random models of transformers' families, each with a tokenizer of its family's format."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = "the a cat dog river runs sleeps never green loud under moon b , . is was film good bad".split()  # noqa: SIM905
VOCABULARY = {token: index for index, token in enumerate(["<s>", "<pad>", "</s>", "<unk>", *WORDS])}
BERT_FORMAT = ("<s> $A </s>", "<s> $A </s> $B:1 </s>:1")
ROBERTA_FORMAT = ("<s> $A </s>", "<s> $A </s> </s> $B </s>")
LLAMA_FORMAT, PLAIN_FORMAT = ("<s> $A", "<s> $A <s> $B"), ("$A", "$A $B")
SIZES = {
    "vocab_size": 128,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "max_position_embeddings": 160,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
GROUPED_HEADS = {"num_key_value_heads": 2, "head_dim": 8}
# By model type: the tokenizer's format, and the configuration beyond SIZES.
MAIN_FAMILIES = {
    "bert": (BERT_FORMAT, {}),
    "roberta": (ROBERTA_FORMAT, {"type_vocab_size": 1}),
    "modernbert": (ROBERTA_FORMAT, {"local_attention": 4, "cls_token_id": 0, "sep_token_id": 2}),
    "mpnet": (ROBERTA_FORMAT, {}),
    "llama": (LLAMA_FORMAT, GROUPED_HEADS),
}
FAMILIES = MAIN_FAMILIES | {
    "albert": (BERT_FORMAT, {"embedding_size": 16}),  # one block, called three times
    "electra": (BERT_FORMAT, {"embedding_size": 16}),
    "distilbert": (BERT_FORMAT, {"hidden_dim": 48}),
    "deberta-v2": (BERT_FORMAT, {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}),
    "gpt2": (PLAIN_FORMAT, {}),  # transposed weights
    "gpt_neox": (PLAIN_FORMAT, {}),
    "opt": (LLAMA_FORMAT, {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    "qwen3": (PLAIN_FORMAT, GROUPED_HEADS),
    "gemma3_text": (LLAMA_FORMAT, GROUPED_HEADS | {"sliding_window": 4}),  # a scaled embedding
    "falcon": (PLAIN_FORMAT, {}),  # a subclass of nn.Linear
    "nomic_bert": (BERT_FORMAT, {}),  # its checkpoint fuses what its modules keep apart
    "mixtral": (LLAMA_FORMAT, GROUPED_HEADS | {"num_local_experts": 11}),  # its modules stack the checkpoint's experts
}


def save_tiny_backbone(directory, model_type, model_class=transformers.AutoModel):
    (single, pair), fields = FAMILIES.get(model_type, (BERT_FORMAT, {}))
    torch.manual_seed(0)
    model = model_class.from_config(transformers.AutoConfig.for_model(model_type, **SIZES | fields))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1 * (parameter.dim() == 1))
            parameter.copy_(parameter.bfloat16())  # so that the default storage format is exact
    model.save_pretrained(directory)
    backend = Tokenizer(models.WordLevel(VOCABULARY, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing(single, pair, [("<s>", 0), ("</s>", 2)])
    transformers.TokenizersBackend(
        tokenizer_object=backend,
        unk_token="<unk>",
        eos_token="</s>",
        padding_side="left" if model_type == "llama" else "right",
    ).save_pretrained(directory)
    return str(directory)
