"""The tokens that distinguish label words."""

from support.networks import load_pretrained

from dist_glue.data.tasks import GLUE
from dist_glue.objectives.verbalizer import Verbalizer


def test_only_labels_with_common_first_tokens_get_class_vectors(tiny_model):
    def uses_class_vectors(words):
        return Verbalizer.from_words(words, load_pretrained(tiny_model).tokenizer, False).uses_class_vectors

    glue_words = [task.objective.label_words for name, task in GLUE.items() if name != "stsb"]
    assert not any(map(uses_class_vectors, [*glue_words, ("0", "1", "2")]))
    assert uses_class_vectors(("card_arrival", "card_linking")) and uses_class_vectors(("好", "坏"))
