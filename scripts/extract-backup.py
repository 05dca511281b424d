#!/usr/bin/python3
"""Writes a volume's image from a copy of its store, without Berth. docs/backup-format.md has the format.

With no backup named, it lists them. It needs the Python packages cryptography and zstandard.
"""

import argparse
import base64
import datetime
import functools
import hashlib
import json
import pathlib
import sys
from collections.abc import Iterator
from typing import Any

import zstandard
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

CHUNK = 1 << 20
INDEXED = 1024
REFERENCE = 48


class Refusal(Exception):
    pass


@functools.cache
def cipher(passphrase: str, salt: bytes) -> AESGCM:
    return AESGCM(hashlib.scrypt(passphrase.encode(), salt=salt, n=1 << 15, r=8, p=3, maxmem=64 << 20, dklen=32))


class Store:
    def __init__(self, root: pathlib.Path, passphrase: str | None) -> None:
        self.root, self.passphrase = root, passphrase
        marker = json.loads((root / "store.json").read_bytes())
        if marker["format"] != 1:
            raise Refusal(f"the store has format {marker['format']}, and this script reads format 1")
        if (marker["passphraseCheck"] is None) != (passphrase is None):
            raise Refusal("give --passphrase-file if the store is encrypted, and only then")

    def read(self, key: str) -> bytes:
        stored = (self.root / key).read_bytes()
        try:
            if self.passphrase is not None:
                stored = cipher(self.passphrase, stored[:16]).decrypt(stored[16:28], stored[28:], key.encode())
            return zstandard.decompress(stored)
        except (InvalidTag, ValueError, zstandard.ZstdError):
            raise Refusal(f"{key} is damaged, or the passphrase is wrong") from None

    def manifest(self, volume: str, name: str) -> Any:
        version = json.loads(self.read(f"volumes/{volume}/backups/{name}.record"))["version"]
        key = f"volumes/{volume}/backups/{version}.manifest"
        manifest = json.loads(self.read(key))
        if manifest["key"] != key:
            raise Refusal(f"{key} belongs to another backup")
        return manifest["content"]

    def data(self, volume: str, index: int, reference: bytes) -> bytes:
        key = f"volumes/{volume}/data/{index}/{reference[:16].hex()}"
        plain = self.read(key)
        if hashlib.sha256(plain).digest() != reference[16:]:
            raise Refusal(f"{key} holds other data than was written")
        return plain

    def chunks(self, volume: str, indexes: dict[str, str]) -> Iterator[tuple[int, bytes]]:
        for number, reference in indexes.items():
            index = self.data(volume, int(number), base64.b64decode(reference))
            for entry in range(INDEXED):
                chunk = index[entry * REFERENCE : (entry + 1) * REFERENCE]
                if any(chunk):
                    yield (int(number) * INDEXED + entry) * CHUNK, self.data(volume, int(number), chunk)


def show(store: Store) -> None:
    for record in sorted(store.root.glob("volumes/*/backups/*.record")):
        volume, name = record.parent.parent.name, record.stem
        try:
            backup = store.manifest(volume, name)["backup"]
        except (Refusal, FileNotFoundError) as error:
            print(f"b-{volume}-{name} is unfinished or damaged: {error}", file=sys.stderr)
            continue
        time = datetime.datetime.fromtimestamp(backup["createdUnixNanos"] // 10**9, datetime.timezone.utc)
        print(f"b-{volume}-{name}", time.isoformat(), backup["size"], *(ascii(backup[key]) for key in ("name", "claim")))


def extract(store: Store, backup: str, image: pathlib.Path) -> None:
    parts = backup.strip().split("-")
    if len(parts) < 3 or not all(part.isalnum() for part in parts[:3]):
        raise Refusal("give the backup's id, which starts with b-")
    manifest = store.manifest(parts[1], parts[2])
    with image.open("xb") as file:
        try:
            file.truncate(manifest["backup"]["size"])
            for offset, chunk in store.chunks(parts[1], manifest["indexes"]):
                file.seek(offset)
                file.write(chunk)
        except BaseException:
            image.unlink()
            raise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=pathlib.Path, help="the directory that holds store.json")
    parser.add_argument("backup", nargs="?", help="the backup's id")
    parser.add_argument("image", nargs="?", type=pathlib.Path, default="volume.img", help="a file that is not there yet")
    parser.add_argument("--passphrase-file", type=pathlib.Path)
    args = parser.parse_args()
    try:
        passphrase = args.passphrase_file and args.passphrase_file.read_bytes().decode("utf-8-sig").strip()
        store = Store(args.store, passphrase)
        if args.backup is None:
            show(store)
        else:
            extract(store, args.backup, args.image)
    except (Refusal, OSError, ValueError) as error:
        sys.exit(f"extract-backup: {error}")


if __name__ == "__main__":
    main()
