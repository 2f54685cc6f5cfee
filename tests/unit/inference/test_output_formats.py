"""The writers of `predict`'s output formats."""

import json

from dist_glue.inference.output_formats import build_schema, get_output_format


def test_repeated_column_name_loses_no_cell_in_json_lines(tmp_path):
    path, schema = tmp_path / "out.jsonl", build_schema(["a", "a", "prediction"], {"prediction": float})
    with get_output_format(path).open_writer(path, schema) as writer:
        writer.write_rows([["x", "y", "z", 1.5]])
    assert json.loads(path.read_text()) == {"a": "x", "a_2": "y", "prediction": "z", "new_prediction": 1.5}
