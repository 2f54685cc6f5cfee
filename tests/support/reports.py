"""Parses the outputs of `report`."""

import argparse
import re
import shlex
from xml.etree import ElementTree

from dist_glue.config.settings import Settings, add_training_flags


def parse_page(path):
    text = path.read_text(encoding="utf-8").removeprefix("<!doctype html>")
    return ElementTree.fromstring(re.sub("<meta [^>]*>", "", text))


def get_texts(html, path):
    return [" ".join("".join(node.itertext()).split()) for node in html.findall(path)]


def get_best_entries(html):
    boxes = [node for node in html.iter("div") if node.get("class", "").startswith("winner ")]
    return tuple(
        [text for box in boxes if kind in box.get("class") for text in get_texts(box, "p")]
        for kind in ("score", "memory")
    )


def parse_advice(text):
    """Return the settings of each advised command, through `train`'s parser."""
    add_training_flags(parser := argparse.ArgumentParser())
    commands = re.findall(r"^  dist-glue train (.*)", text, re.MULTILINE)
    return [Settings.from_values(vars(parser.parse_args(shlex.split(command)))) for command in commands]
