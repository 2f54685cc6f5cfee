import os
import signal
from functools import cache
from pathlib import Path

import pytest
from support.memoization import memoize_package_metadata, memoize_tokenizers

# One thread for each process: test workers and their ranks run concurrently on few cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("DIST_GLUE_DATA", None)
# Driver scripts import `support`.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
# Tests start more ranks than a host has GPUs, so the GPUs are visible only under `make gpu-check`.
if "DIST_GLUE_TEST_GPU" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
# A shell starts background jobs with SIGINT ignored, and the launchers under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
memoize_package_metadata()
pytest.register_assert_rewrite("support.installation", "support.interruption", "support.rank_cases")


@pytest.fixture(scope="session", autouse=True)
def temporary_feature_cache(tmp_path_factory):
    """Features are cached in a temporary directory, while models stay in the user's hub cache."""
    from huggingface_hub.constants import HF_HOME

    os.environ["HF_HOME"] = HF_HOME
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def memoized_tokenizers():
    memoize_tokenizers()


def _save_tiny_t5(directory, **architecture):
    import torch
    from transformers import AutoTokenizer, T5Config, T5ForConditionalGeneration

    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 8, "num_heads": 4, "d_ff": 64, "num_layers": 3, "decoder_start_token_id": 0}
    model = T5ForConditionalGeneration(T5Config(**sizes, **architecture))
    with torch.no_grad():
        if not model.config.scale_decoder_outputs:
            model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) / 4)
        for name, weight in model.named_parameters():
            if "layer_norm" in name:
                weight.uniform_(0.5, 1.5)
            weight.copy_(weight.bfloat16())  # T5's pretrained weights are exact in bf16
    model.save_pretrained(directory)
    AutoTokenizer.from_pretrained("google-t5/t5-small").save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The directory of a random T5 with num_layers=3 and d_model=32, and T5-small's tokenizer."""
    directory = _save_tiny_t5(tmp_path_factory.mktemp("tiny-t5"))
    os.environ["TINY_MODEL_DIRECTORY"] = directory  # the fork server preloads its tokenizer
    return directory


@pytest.fixture(scope="session")
def tiny_v11_model(tmp_path_factory):
    """Like `tiny_model`, with T5 v1.1's gated feed-forward and untied head, and num_decoder_layers=2."""
    directory = tmp_path_factory.mktemp("tiny-t5-v11")
    return _save_tiny_t5(directory, feed_forward_proj="gated-gelu", tie_word_embeddings=False, num_decoder_layers=2)


@pytest.fixture(scope="session")
def create_tiny_backbone(tmp_path_factory):
    """Maps a model type in `FAMILIES` to the directory of a random model with three blocks."""
    from support.tiny_backbones import save_tiny_backbone

    return cache(lambda model_type: save_tiny_backbone(tmp_path_factory.mktemp(model_type), model_type))


@pytest.fixture(scope="session")
def real_data():
    if "DIST_GLUE_TEST_DATA" not in os.environ:
        pytest.skip("DIST_GLUE_TEST_DATA does not name a directory with glue/ and banking77/")
    return Path(os.environ["DIST_GLUE_TEST_DATA"])


@pytest.fixture(scope="session")
def synthetic_glue(tmp_path_factory):
    """RTE, STS-B and MNLI in the hub's layout, with short random rows. RTE's dev split has its real row count."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    from dist_glue.data.tasks import GLUE

    directory, rng = tmp_path_factory.mktemp("glue"), np.random.default_rng(0)
    words = ["the", "a", "cat", "dog", "river", "runs", "sleeps", "never", "green", "loud", "under", "moon"]
    for name, row_counts in {
        "rte": {"train": 21, "validation": 277, "test": 5},
        "stsb": {"train": 21, "validation": 10, "test": 5},
        "mnli": {"train": 21, "validation_matched": 10, "validation_mismatched": 8, "test_matched": 5},
    }.items():
        (directory / name).mkdir()
        for split, count in row_counts.items():
            task = GLUE[name]
            columns = {
                prompt: [" ".join(rng.choice(words, length)) for length in rng.integers(1, 9, count)]
                for prompt in task.prompts
            }
            if name == "stsb":
                labels = rng.uniform(0, 5, count)
            else:
                labels = rng.integers(len(task.objective.classes), size=count)
            columns |= {"label": np.full_like(labels, -1) if "test" in split else labels, "idx": np.arange(count)}
            pq.write_table(pa.table(columns), directory / name / f"{split}-00000-of-00001.parquet")
    return str(directory)
