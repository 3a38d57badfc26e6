"""This module converts the groups, datasets, links and types of HDF5."""

import sys
from functools import partial
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

import numpy as np

from pytest_numgold.values.converters.containers import (
    Deferred,
    annotated,
    group,
    on_disk,
    require_open,
    require_size,
)
from pytest_numgold.values.converters.converter import Parts, subclass_of
from pytest_numgold.values.leaf import Exact

# A scale lists there the datasets that use it, which their DIMENSION_LIST says already.
_MIRROR = "REFERENCE_LIST"


def _group(owner: Any, top: str | None = None) -> dict[str, Any]:
    """Return a group's members. `top` names the group that is being checked, if this lies in it."""
    require_open(bool(owner))
    members = {name: Deferred(partial(_member, owner, name, top or owner.name)) for name in owner}
    block = _user_block(owner.file) if owner.name == "/" else b""
    return group(members, attrs=_attributes(owner), userblock=block)


def _user_block(file: Any) -> bytes:
    """Return what another program has put before the file's HDF5."""
    if not file.userblock_size or not Path(file.filename).is_file():
        return b""
    with Path(file.filename).open("rb") as raw:
        block = raw.read(file.userblock_size).rstrip(b"\0")
    # MATLAB writes a time stamp there, and nothing else.
    return b"" if block.startswith(b"MATLAB") else block


def _member(owner: Any, name: str, top: str) -> Any:
    h5py = sys.modules["h5py"]
    link = owner.get(name, getlink=True)
    if isinstance(link, h5py.HardLink):
        member = owner[name]
        return _group(member, top) if isinstance(member, h5py.Group) else member
    # The folder of an external link's file may be a temporary one.
    target = PurePath(getattr(link, "filename", "")).name + link.path
    # What a link leads to inside the value is checked where it is.
    is_soft = isinstance(link, h5py.SoftLink)
    if is_soft and PurePosixPath(owner.name, link.path).is_relative_to(top):
        return f"a link to {target}"
    if (linked := owner.get(name)) is None:
        raise ValueError(f"the link {name!r} in {owner.name} leads to {target}, which is missing")
    return Parts(link=Exact(target), data=linked)


def _dataset(dataset: Any) -> Any:
    require_open(bool(dataset))
    require_size(dataset)
    _require_sources(dataset)
    kind = _type_names(dataset.dtype)
    if dataset.id.get_type().committed():
        kind["name"] = sys.modules["h5py"].h5i.get_name(dataset.id.get_type())
    return annotated(
        _resolved(dataset[()], dataset.file),
        attrs=_attributes(dataset),
        type=kind and Exact(kind),
        fill=_fill_value(dataset),
    )


def _fill_value(dataset: Any) -> list[Any]:
    """Return the value that marks missing data, if the writer chose one."""
    chosen = sys.modules["h5py"].h5d.FILL_VALUE_USER_DEFINED
    is_chosen = dataset.id.get_create_plist().fill_value_defined() == chosen
    return [dataset.fillvalue] if is_chosen else []


def _require_sources(dataset: Any) -> None:
    """Refuse a dataset whose data lies elsewhere and is missing. HDF5 would fill it in silently."""
    for name, offset, size in dataset.external or ():
        needed = offset + min(size, dataset.nbytes)
        if Path(name).is_file() and Path(name).stat().st_size < needed:
            raise ValueError(f"{name} holds the data of {dataset.name}, and is cut short")
    if not dataset.is_virtual:
        return
    for source in dataset.virtual_sources():
        # With a block number in its name, a source stands for as many as there are.
        if "%b" not in source.file_name + source.dset_name and not _has_source(dataset, source):
            raise ValueError(
                f"the virtual dataset {dataset.name} lacks all or part of its source "
                f"{source.dset_name} in {source.file_name}"
            )


def _has_source(dataset: Any, source: Any) -> bool:
    """Look for a source where HDF5 does: beside the virtual file, and in the working folder."""
    if source.file_name == ".":
        return _covers(dataset.file.get(source.dset_name), source)
    folder, name = Path(dataset.file.filename).parent, Path(source.file_name)
    for path in (folder / name, folder / name.name, name):
        if path.is_file():
            with sys.modules["h5py"].File(path, "r") as file:
                return _covers(file.get(source.dset_name), source)
    return False


def _covers(dataset: Any, source: Any) -> bool:
    h5py = sys.modules["h5py"]
    if not isinstance(dataset, h5py.Dataset):
        return False
    _require_sources(dataset)
    space = source.src_space
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        return bool(dataset.size >= source.vspace.get_select_npoints())
    if space.is_regular_hyperslab() and h5py.h5s.UNLIMITED in sum(
        space.get_regular_hyperslab(), ()
    ):
        return True
    _, last = space.get_select_bounds()
    return len(last) == dataset.ndim and bool(np.less(last, dataset.shape).all())


def _attributes(owner: Any) -> dict[str, Any]:
    return {
        name: Deferred(partial(_attribute, owner, name)) for name in owner.attrs if name != _MIRROR
    }


def _attribute(owner: Any, name: str) -> Any:
    kind = _type_names(owner.attrs.get_id(name).dtype)
    return annotated(_resolved(owner.attrs[name], owner.file), type=kind and Exact(kind))


def _named_type(named: Any) -> Parts:
    kind = _type_names(named.dtype) | {"dtype": str(named.dtype)}
    return Parts(group({"type": Exact(kind)}, attrs=_attributes(named)))


def _type_names(dtype: np.dtype[Any]) -> dict[str, Any]:
    """Return the names of a type's enums, at any depth. NumPy's arrays hold only their numbers."""
    if dtype.names:
        fields = {name: _type_names(dtype[name]) for name in dtype.names}
        return group({}, fields={name: names for name, names in fields.items() if names})
    metadata: Any = dtype.base.metadata or {}
    if isinstance(metadata.get("vlen"), np.dtype):
        return _type_names(metadata["vlen"])
    if dtype.base.names:
        return _type_names(dtype.base)
    return group({}, enum=metadata.get("enum"))


def _resolved(data: Any, file: Any) -> Any:
    """Replace each reference, which is an address, with the name of what it refers to."""
    h5py = sys.modules["h5py"]
    if isinstance(data, h5py.Reference):
        return _reference(data, file)
    if not (isinstance(data, np.ndarray | np.void) and data.dtype.hasobject):
        return data
    data = np.array(data)
    if data.dtype.names:
        for name in data.dtype.names:
            data[name] = _resolved(data[name], file)
    else:
        for index, item in np.ndenumerate(data):
            data[index] = _resolved(item, file)
    return data


def _reference(reference: Any, file: Any) -> Any:
    h5py = sys.modules["h5py"]
    if not reference:
        return "a reference to nothing"
    target = file[reference]
    if target.name is None:
        raise ValueError("a reference leads to an object that has no name")
    name = f"a reference to {target.name}"
    if not isinstance(reference, h5py.RegionReference):
        return name
    region = h5py.h5r.get_region(reference, target.id)
    if region.get_select_type() == h5py.h5s.SEL_HYPERSLABS:
        return f"{name} in the blocks {region.get_select_hyper_blocklist().tolist()}"
    if region.get_select_type() == h5py.h5s.SEL_POINTS:
        return f"{name} at the points {region.get_select_elem_pointlist().tolist()}"
    return f"{name} in {region.get_select_npoints()} elements"


def _refuse_reference(_: object) -> None:
    raise TypeError("an HDF5 reference means nothing without its file. Assert file[reference]")


CONVERTERS = (
    on_disk(subclass_of("h5py", "Group"), _group),
    on_disk(subclass_of("h5py", "Dataset"), _dataset),
    on_disk(subclass_of("h5py", "Datatype"), _named_type),
    on_disk(subclass_of("h5py", "Empty"), lambda empty: f"no data of {empty.dtype}"),
    on_disk(subclass_of("h5py", "Reference"), _refuse_reference),
)
