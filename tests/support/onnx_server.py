"""Serves an ONNX export with onnxruntime and tokenizers alone: DIRECTORY BATCHES_JSON. Prints each batch's output."""

import json
import sys

import numpy as np
import onnxruntime
from tokenizers import Padding, Tokenizer

directory, outputs = sys.argv[1], []
session = onnxruntime.InferenceSession(f"{directory}/model.onnx")
tokenizer = Tokenizer.from_file(f"{directory}/tokenizer.json")
compiled_tokenizer = tokenizer.compile()
for direction, rows in json.loads(sys.argv[2]):
    options = {} if direction == "right" else {"padding": Padding(direction, tokenizer.padding.pad_id)}
    encodings = compiled_tokenizer.encode_batch([row[0] if len(row) == 1 else row for row in rows], **options)
    inputs = {"input_ids": [row.ids for row in encodings], "attention_mask": [row.attention_mask for row in encodings]}
    outputs.append(session.run(["probabilities"], {name: np.array(ids) for name, ids in inputs.items()})[0].tolist())
print(json.dumps(outputs))
