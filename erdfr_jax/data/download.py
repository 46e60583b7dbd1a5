"""Fetches missing archives and lists through TFDS's download manager, checksummed."""

import csv
import logging
import shutil
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from erdfr_jax.atomic import atomically
from erdfr_jax.errors import UserError, one_line

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Remote:
    url: str
    size: int
    sha256: str


def remotes() -> dict[str, Remote]:
    """By each file's path below the data folder."""
    lines = (resources.files(__package__) / "checksums.tsv").read_text().splitlines()
    rows = csv.DictReader(lines, delimiter="\t")
    return {row["name"]: Remote(row["url"], int(row["bytes"]), row["sha256"]) for row in rows}


def download(names: Sequence[str], data_dir: Path, mirror: str | None) -> None:
    known = remotes()
    urls = {name: f"{mirror.rstrip('/')}/{name}" if mirror else known[name].url for name in names}
    scratch = data_dir / ".downloads"
    log.info(
        "Downloading %s into %s", ", ".join(sorted({n.split("/")[0] for n in names})), data_dir
    )
    try:
        from tensorflow_datasets.core import download as tfds
        from tensorflow_datasets.core.download.checksums import UrlInfo
        from tensorflow_datasets.core.utils import Size

        infos = {urls[n]: UrlInfo(Size(known[n].size), known[n].sha256, None) for n in names}
        manager = tfds.DownloadManager(
            download_dir=scratch, url_infos=infos, force_checksums_validation=True
        )
        fetched = manager.download(urls)
    except Exception as error:  # Import, connection, status and checksum errors share no class.
        raise UserError(
            f"Cannot download {urls[names[0]]} ({type(error).__name__}: {one_line(error)}). "
            f"Save it as {data_dir / names[0]} yourself, or point --data_dir at your copy."
        ) from error
    else:
        for name, path in fetched.items():
            (data_dir / name).parent.mkdir(parents=True, exist_ok=True)
            Path(path).replace(data_dir / name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def locked(data_dir: Path) -> FileLock:
    """Runs that start together share one download."""
    data_dir.mkdir(parents=True, exist_ok=True)
    return FileLock(data_dir / ".lock")


def ensure_files(names: Sequence[str], data_dir: Path, mirror: str | None) -> None:
    if not all((data_dir / name).is_file() for name in names):
        with locked(data_dir):
            if missing := [name for name in names if not (data_dir / name).is_file()]:
                download(missing, data_dir, mirror)


def unpack(archive: Path, folder: Path) -> None:
    """Takes the top folder of this name out of the archive. Nothing lands anywhere else."""
    try:
        with atomically(folder) as draft, tarfile.open(archive, "r|*") as tar:
            everything = draft.with_name("unpacked")
            for member in tqdm(tar, f"unpacking {archive.name}", leave=False, disable=None):
                tar.extract(member, everything, filter="data")
            if not (everything / folder.name).is_dir():
                raise tarfile.TarError(f"it has no {folder.name}/")
            (everything / folder.name).rename(draft)
    except (tarfile.TarError, EOFError) as error:
        raise UserError(
            f"Cannot unpack {archive}: {one_line(error)}. Delete it to download it again."
        ) from error


def ensure_folder(name: str, archive: str, data_dir: Path, mirror: str | None) -> Path:
    folder = data_dir / name
    if not folder.is_dir():
        ensure_files([archive], data_dir, mirror)
        with locked(data_dir):
            if not folder.is_dir():
                unpack(data_dir / archive, folder)
    return folder


def required(path: Path) -> Path:
    if not path.is_file():
        raise UserError(f"{path} is missing. Unpack the dataset into {path.parent} again.")
    return path
