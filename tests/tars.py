"""Writing small tar files in each layout, and reading a source back."""

import io
import tarfile

from common.base.distributed import World
from common.data.image_data import Validation
from common.data.sources.splits import open_splits


def write_tar(path, members, format=tarfile.PAX_FORMAT):
    """`members` maps names to bytes or text, or to None for a folder. As pairs, names may repeat."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(tar_bytes(members, format))
    return path


def tar_bytes(members, format=tarfile.PAX_FORMAT):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as tar:
        for name, content in members.items() if isinstance(members, dict) else members:
            header, content = tarfile.TarInfo(name), content.encode() if isinstance(content, str) else content
            header.type, header.size = (tarfile.DIRTYPE, 0) if content is None else (tarfile.REGTYPE, len(content))
            header.mtime = (
                1.5 if format == tarfile.PAX_FORMAT else 1
            )  # a PAX header for each member, as real shards have
            tar.addfile(header, io.BytesIO(content or b""))
    return file.getvalue()


def shard(labels, prefix=""):
    """The members of WebDataset samples whose images are their own keys."""
    keys = [f"{prefix}{number:04}" for number in range(len(labels))]
    return {
        name: content
        for key, label in zip(keys, labels, strict=True)
        for name, content in ((f"{key}.cls", str(label)), (f"{key}.jpg", key))
    }


def files_under(folder, prefix=""):
    """In reverse order, so that nothing depends on the order in a tar."""
    files = sorted((path for path in folder.rglob("*") if path.is_file()), reverse=True)
    return {f"{prefix}{path.relative_to(folder)}": path.read_bytes() for path in files}


def write_tar_of_tars(path, folder, format=tarfile.PAX_FORMAT):
    classes = sorted(folder.iterdir(), reverse=True)
    return write_tar(path, {f"{each.name}.tar": tar_bytes(files_under(each), format) for each in classes}, format)


def opened(*paths, train=True, val=True, classes=None, **validation):
    return open_splits(paths, Validation(**validation), World(), train=train, val=val, classes=classes)


def open_val_folder(root, classes, labels_file=None):
    return opened(root.with_name("no training"), root, train=False, classes=classes, labels_file=labels_file).val


def samples(source):
    return [(source.read(sample), label) for sample, label in enumerate(source.labels.tolist())]
