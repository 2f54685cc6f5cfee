"""Writes two-row GLUE dev files, in the official layout and in the hub's."""

import pyarrow as pa
import pyarrow.parquet as pq

from dist_glue.data.tasks import GLUE

FIRST_TEXTS, SECOND_TEXTS = ['"An open quote', "index/a"], ['a closing one"', "café"]
OFFICIAL_FILES = {
    "cola": ("CoLA/dev.tsv", "", "gj04\t{digit}\t\t{first}"),
    "sst2": ("SST-2/dev.tsv", "sentence\tlabel\n", "{first} \t{digit}"),
    "mrpc": ("MRPC/dev.tsv", "\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n", "{digit}\t1\t2\t{first}\t{second}"),
    "qqp": ("QQP/dev.tsv", "id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate\n", "\t\t\t{first}\t{second}\t{digit}"),
    "mnli": ("MNLI/dev_matched.tsv", "sentence1\tsentence2\tlabel1\tgold_label\n", "{second}\t{first}\t-\t{word}"),
    "qnli": ("QNLI/dev.tsv", "index\tquestion\tsentence\tlabel\r\n", "0\t{first}\t{second}\t{word}\r"),
    "rte": ("RTE/dev.tsv", "index\tsentence1\tsentence2\tlabel\n", "0\t{first}\t{second}\t{word}"),
    "stsb": ("STS-B/dev.tsv", "index\tsentence1\tsentence2\tscore\n", "0\t{first}\t{second}\t{score}"),
}
SCORES = ["3.800", "2.11111111111111"]


def write_official_file(directory, name):
    file, header, row = OFFICIAL_FILES[name]
    rows = [
        row.format(
            first=FIRST_TEXTS[index],
            second=SECOND_TEXTS[index],
            digit=1 - index,
            word=GLUE[name].objective.label_words[1 - index],
            score=SCORES[index],
        )
        for index in range(2)
    ]
    (directory / file).parent.mkdir(parents=True)
    (directory / file).write_bytes((header + "\n".join(rows) + "\n").encode())
    return directory / file


def write_hub_copy(directory, name, labels=(1, 0)):
    columns = dict(zip(GLUE[name].columns, ([text + " " for text in FIRST_TEXTS], SECOND_TEXTS), strict=False))
    columns["label"] = pa.array(map(float, SCORES), pa.float32()) if name == "stsb" else pa.array(labels)
    path = directory / name / f"validation{'_matched' * (name == 'mnli')}-00000-of-00001.parquet"
    path.parent.mkdir(parents=True)
    pq.write_table(pa.table(columns), path)
    return path
