"""`replace_atomically` on existing files, symbolic links and pipes."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

from dist_glue.utils.files import replace_atomically


def test_replacement_keeps_mode_and_writes_through_links_and_pipes(tmp_path):
    def write_text(path):
        with replace_atomically(path) as temporary_file:
            temporary_file.write_text("new")

    private, link, pipe = (tmp_path / name for name in ("private", "link", "pipe"))
    private.touch(0o600)
    link.symlink_to(private)
    write_text(link)
    assert link.is_symlink() and (private.read_text(), stat.S_IMODE(private.stat().st_mode)) == ("new", 0o600)
    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(pipe.read_text)
        write_text(pipe)
        assert received.result(10) == "new" and pipe.is_fifo()
