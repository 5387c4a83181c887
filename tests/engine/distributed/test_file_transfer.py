"""Checkpoints reach, and come back from, a rank that does not share the first rank's file system."""

from pathlib import Path

from sapwood.engine.distributed import file_transfer


class TwoRanks:
    """Runs both ranks' jobs in this process. Rank 1 sees none of the files in `hidden`."""

    world_size, failure = 2, None

    def __init__(self, hidden, monkeypatch):
        self.rank, list_files = 0, file_transfer._files
        monkeypatch.setattr(
            file_transfer,
            "_files",
            lambda folder: {} if self.rank and folder == hidden else list_files(folder),
        )

    def run_each(self, jobs, together=False):
        results = []
        for self.rank, job in enumerate(jobs):
            results.append(job())
        self.rank = 0
        return results


def test_each_ranks_shard_is_gathered_and_every_rank_reads_them_all(tmp_path, monkeypatch):
    ranks, seen = TwoRanks(tmp_path, monkeypatch), {}

    def save(folder):
        (folder / f"shard-{ranks.rank}").write_bytes(b"weights" * ranks.rank)

    def load(folder):
        seen[folder] = {path.name: path.read_bytes() for path in folder.iterdir()}

    file_transfer.write_on_all_ranks(ranks, save, tmp_path)
    file_transfer.read_on_all_ranks(ranks, load, tmp_path)
    assert [*seen.values()] == [{"shard-0": b"", "shard-1": b"weights"}] * 2
    assert [*filter(Path.exists, seen)] == [tmp_path]
