import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="file.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, (str, bytes)):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        elif path.suffix == ".arrow":
            with pa.ipc.new_stream(path, content.schema) as writer:
                writer.write_table(content)
        else:
            (feather.write_feather if path.suffix == ".feather" else pq.write_table)(content, path)
        return path

    return write_file
