"""Gives a new file the permissions of the files that it replaces, and never wider ones."""

import contextlib
import functools
import operator
import os
import struct
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

_ACL = "system.posix_acl_access"
_ACL_HEADER_BYTES, _ACL_ENTRY, _ACL_OWNING_GROUP = 4, struct.Struct("<HHI"), 4
_ANY = -1


class Permissions(NamedTuple):
    mode: int
    owner: int
    group: int
    acl: bytes
    """With an ACL, the mode's group bits are only a mask over the ACL's entries."""


def _read_acl(file: str | int) -> bytes:
    try:
        return os.getxattr(file, _ACL)
    except OSError:
        return b""


def _for_any_group(old: Permissions) -> Permissions:
    """For a file that gets another owning group, which must get no more than everyone had."""
    if not old.acl:
        shared = old.mode >> 3 & old.mode & 0o7
        return old._replace(mode=old.mode & 0o700 | shared << 3 | shared, group=_ANY)
    entries = (
        _ACL_ENTRY.pack(tag, rights & old.mode if tag == _ACL_OWNING_GROUP else rights, who)
        for tag, rights, who in _ACL_ENTRY.iter_unpack(old.acl[_ACL_HEADER_BYTES:])
    )
    return old._replace(group=_ANY, acl=old.acl[:_ACL_HEADER_BYTES] + b"".join(entries))


def read_permissions(paths: Iterable[str]) -> Permissions | None:
    """What all of the files allow, or None if none of them exists."""
    found = set()
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(path)
            mode = status.st_mode & 0o777
            found.add(Permissions(mode, status.st_uid, status.st_gid, _read_acl(path)))
    if not found:
        return None
    if len({each.group for each in found}) > 1:
        found = set(map(_for_any_group, found))
    modes, owners, groups, acls = map(set, zip(*found, strict=True))
    mode = functools.reduce(operator.and_, modes)
    if len(acls) > 1:
        mode, acls = mode & 0o700, {b""}
    return Permissions(mode, owners.pop() if len(owners) == 1 else _ANY, groups.pop(), acls.pop())


def create(path: str, *, is_private: bool) -> BinaryIO:
    """Whoever opens a file can read what is written later, so a private one starts that way."""
    mode = 0o600 if is_private else 0o666
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode))


def set_permissions(file: int, wanted: Permissions) -> None:
    """The file must start out private. Whatever cannot be set then leaves it more private."""
    try:
        os.fchown(file, _ANY, wanted.group)
    except OSError:
        if os.fstat(file).st_gid != wanted.group:
            wanted = _for_any_group(wanted)
    with contextlib.suppress(OSError):
        if wanted.acl:
            os.setxattr(file, _ACL, wanted.acl)
        elif _read_acl(file):  # The folder's default.
            os.removexattr(file, _ACL)
        os.fchmod(file, wanted.mode)
    with contextlib.suppress(OSError):
        os.fchown(file, wanted.owner, _ANY)
