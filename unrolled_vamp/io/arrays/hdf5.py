"""The datasets of an HDF5 file, with those that its links and virtual datasets lead to."""

import contextlib
import importlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.arrays.variables import (
    MAP_ABOVE_BYTES,
    Variable,
    Variables,
    check_size,
    read_raw,
)

with contextlib.suppress(ImportError):  # Importing it registers bitshuffle, LZ4, Blosc and others.
    importlib.import_module("hdf5plugin")


@contextlib.contextmanager
def open_hdf5(path: Path, wanted: str = "") -> Iterator[Variables]:
    """Every dataset of numbers, by its paths. A large one that is stored plainly is mapped.

    Data that cannot be read is listed too, so that its neighbour never passes for the only array.
    ``wanted`` is the path of a dataset that must be listed under that very path if it exists.
    """

    def load(stored_name: bytes) -> np.ndarray:
        return read_dataset(path, file[stored_name])

    variables: Variables = {}
    by_address: dict[tuple[Path, int], Variable] = {}
    with h5py.File(path, "r") as file:
        for stored_name, node in _walk(file, wanted.lstrip("/").rpartition("/")[0].encode()):
            name = stored_name.decode(errors="backslashreplace")  # Old files use Latin-1.
            variable = Variable(getattr(node, "shape", None) or (), partial(load, stored_name))
            if node is None:
                link = file.get(stored_name, getlink=True)
                target = f"{getattr(link, 'filename', path.name)}:{getattr(link, 'path', name)}"
                variables[name] = variable._replace(
                    obstacle=f"a link to {target}, which is missing"
                )
            elif _dtype(node).names == ("head", "traj", "data"):
                variables[name] = variable._replace(
                    obstacle="ISMRMRD raw data, which is a list of readouts: sort them into a "
                    "k-space array first, for example with the ismrmrd package"
                )
            elif node.shape is not None and _holds_numbers(node):
                holder, offset = Path(node.file.filename).resolve(), node.id.get_offset()
                if node.nbytes > MAP_ABOVE_BYTES and offset and node.dtype.kind in "fc":
                    raw = partial(read_raw, holder, node.dtype, node.shape, offset)
                    variable = Variable(node.shape, raw, is_mapped=True)
                if node.dtype.kind in "biufc":
                    variable = variable._replace(open=partial(_open_dataset, path, stored_name))
                address = holder, h5py.h5o.get_info(node.id).addr
                variables[name] = by_address.setdefault(address, variable)
        yield variables


def _open_dataset(path: Path, name: bytes) -> Any:
    """A dataset that can be read. Its file stays open for as long as the dataset is in use."""
    _check_storage(dataset := h5py.File(path, "r")[name])
    return dataset


def _walk(file: Any, first_group: bytes) -> Iterator[tuple[bytes, Any]]:
    """The path and the dataset of each member. A broken link has None as its dataset.

    Links may form cycles, so each group is entered once, under the first path that reaches it.
    """
    paths, entered = [first_group, b""], set()
    for path in paths:  # The list grows as groups are found.
        group = _follow(file, path or b"/")
        if not isinstance(group, h5py.Group) or group in entered:
            continue
        entered.add(group)
        for key in group.id:
            name, node = (path + b"/" + key).lstrip(b"/"), _follow(group, key)
            if isinstance(node, h5py.Dataset | None):
                yield name, node
            else:
                paths.append(name)


def _follow(group: Any, name: bytes) -> Any:
    """What a name leads to, or None if it is a soft or external link that leads nowhere."""
    try:
        return group[name]
    except (KeyError, RuntimeError):  # RuntimeError: a link that leads back to itself.
        if b"/" not in name and isinstance(group.get(name, getlink=True), h5py.HardLink):
            raise
        return None


def _dtype(dataset: Any) -> np.dtype:
    """The dataset's type, or "object" for one that NumPy lacks, such as a time stamp."""
    with contextlib.suppress(TypeError):
        return dataset.dtype
    return np.dtype(object)


def _holds_numbers(dataset: Any) -> bool:
    """Whether it holds plain numbers, or complex ones as pairs under one of the usual names."""
    fields = " ".join(_dtype(dataset).names or ()).lower()
    return _dtype(dataset).kind in "biufc" or fields in ("real imag", "re im", "r i")


def read_dataset(path: Path, dataset: Any) -> np.ndarray:
    """The values of a dataset that was reached from the file ``path``."""
    check_size(path, dataset.shape)
    if not _holds_numbers(dataset):
        raise ValueError(f"{dataset.name} does not hold numbers")
    _check_storage(dataset)
    values = np.asarray(dataset[()])
    names = values.dtype.names
    return values[names[0]] + 1j * values[names[1]] if names else values


def _check_storage(dataset: Any) -> None:
    """Refuse a dataset that HDF5 would fail to decode, or would fill with made-up values."""
    holder, settings = Path(dataset.file.filename), dataset.id.get_create_plist()
    place = f"{holder}:{dataset.name}"
    if dataset.external:  # It could name any file of the user's, and pass its bytes off as data.
        raise InputError(
            f"{place} keeps its values as raw bytes in another file, {dataset.external[0][0]}, "
            "which is not read. Copy them into the HDF5 file, as h5repack does."
        )
    for code, *_ in map(settings.get_filter, range(settings.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            raise InputError(
                f"{place} is compressed by HDF5's plug-in filter {code}. To read the usual "
                "plug-ins, such as bitshuffle, LZ4 and Blosc: pip install hdf5plugin."
            )
    sources = dataset.virtual_sources() if dataset.is_virtual else ()
    for file_name, name in dict.fromkeys(source[1:3] for source in sources):
        if "%b" in file_name + name:  # A numbered series ends with the last source that exists.
            continue
        # HDF5 looks for a source in these places, and silently fills in if it finds none.
        stored = Path(holder.name if file_name == "." else file_name.replace("%%", "%"))
        local = Path(stored.name if stored.is_absolute() else stored)
        places = (
            holder.parent / stored,
            holder.parent / local,
            local,
            holder.resolve().parent / local,
        )
        found = next(filter(Path.is_file, places), None)
        with h5py.File(found, "r") if found else contextlib.nullcontext({}) as file:
            if file.get(name) is None:
                raise InputError(
                    f"{place} is a virtual dataset, and its source {stored}:{name} is missing. "
                    f"Put that file beside {holder.name}."
                )
            _check_storage(file[name])
