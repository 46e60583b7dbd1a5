"""miniImageNet, as `images/` beside `split/train.csv` and `split/test.csv`."""

from pathlib import Path, PurePosixPath

from erdfr_jax.config.preprocessing import Preprocessing
from erdfr_jax.data.datasets.download import required
from erdfr_jax.data.decoded import photo_split
from erdfr_jax.data.images import Dataset, Split
from erdfr_jax.errors import UserError, first_few
from erdfr_jax.system.text import line_error, numbered_rows


def table(path: Path) -> dict[str, str]:
    """The class of each file name."""
    found: dict[str, str] = {}
    rows = numbered_rows(required(path), 2)
    number, header = next(rows, (1, []))
    if [cell.lower() for cell in header] != ["filename", "label"]:
        raise line_error(path, number, "expected the header filename,label.")
    for number, (file, label) in rows:
        name = PurePosixPath(file).name
        if name in found or "." not in name:
            raise line_error(path, number, f"{file} is listed twice or is not a file name.")
        found[name] = label
    return found


def read_mini_imagenet(data_dir: Path, preprocessing: Preprocessing) -> Dataset:
    root = data_dir / "miniimagenet"
    if not root.is_dir():
        raise UserError(
            f"{root} is missing, and ImageNet's terms rule out downloading it for you. Put "
            "images/, split/train.csv and split/test.csv there, or set --data_dir."
        )
    train, test = table(root / "split/train.csv"), table(root / "split/test.csv")
    label_of = {name: label for label, name in enumerate(dict.fromkeys(train.values()))}
    if unknown := sorted(set(test.values()) - set(label_of)):
        raise UserError(f"{root}/split/train.csv lacks test.csv's class {first_few(unknown)}.")
    if shared := sorted(train.keys() & test.keys()):
        raise UserError(f"Both tables in {root}/split list {first_few(shared, 3)}.")

    def split(classes: dict[str, str]) -> Split:
        paths = [root / "images" / name for name in classes]
        return photo_split(paths, [label_of[c] for c in classes.values()], preprocessing)

    return Dataset(list(label_of), split(train), split(test))
