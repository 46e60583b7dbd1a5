"""Paths as users give them."""

import os
import re
from pathlib import Path

from erdfr_jax.errors import UserError

PathLike = str | os.PathLike[str]


def local_path(given: PathLike) -> Path:
    """The path with `~` expanded. An address such as gs://bucket/run is refused."""
    text = os.fspath(given)
    # One slash is enough, since pathlib merges the two. One letter is a Windows drive.
    if address := re.match(r"([A-Za-z][A-Za-z0-9+]+):/+([^/]*)", text):
        cure = {
            "gs": f"Mount the bucket with `gcsfuse --implicit-dirs {address[2]} FOLDER`",
            "s3": f"Mount the bucket with `rclone mount :s3:{address[2]} FOLDER`",
        }.get(address[1].lower(), "Download or mount it")
        raise UserError(f"{text} is an address, not a path. {cure}, and give the local path.")
    return Path(text).expanduser()
