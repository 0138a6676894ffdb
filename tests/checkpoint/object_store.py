"""An object store in memory, at `objects://`, that can fail any one request.

It makes the requests that s3fs makes. There are no folders, a write is whole or absent, and deleting an absent key
succeeds. `isfile`, `exists`, `isdir` and `find` are fsspec's own, which swallow errors.
"""

import hashlib
import threading
import uuid

import fsspec
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from stretto.storage import Place

WRITES = ("PUT", "COPY", "DELETE")


class Bucket:
    """
    Attributes:
        requests: The method and the key of each so far.
        before: Called with those before each request. It may raise.
        after: The same, once the request has had its effect. An error here is an answer that was lost.
    """

    all = {}

    def __init__(self, objects=()):
        self.objects, self.requests, self.lock = dict(objects), [], threading.RLock()
        self.before = self.after = lambda method, key: None
        self.name = uuid.uuid4().hex
        self.url = f"objects://{self.name}"
        Bucket.all[self.name] = self

    def __enter__(self):
        return self

    def __exit__(self, *error):
        del Bucket.all[self.name]

    def __truediv__(self, key):
        return Place.of(f"{self.url}/{key}", "url")

    def request(self, method, key, effect):
        self.before(method, key)
        with self.lock:
            self.requests.append((method, key))
            result = effect()
        self.after(method, key)
        return result


class ObjectStore(AbstractFileSystem):
    protocol = "objects"

    def info(self, path, **options):
        bucket, key = self._split(path)
        if (data := bucket.request("HEAD", key, lambda: bucket.objects.get(key))) is not None:
            return _file(f"{bucket.name}/{key}", data)
        if self._list(path):
            return _folder(f"{bucket.name}/{key}")
        raise FileNotFoundError(path)

    def ls(self, path, detail=True, **options):
        if not (entries := self._list(path)):
            raise FileNotFoundError(path)
        return entries if detail else [entry["name"] for entry in entries]

    def cat_file(self, path, start=None, end=None, **options):
        bucket, key = self._split(path)
        if (data := bucket.request("GET", key, lambda: bucket.objects.get(key))) is None:
            raise FileNotFoundError(path)
        return data[start:end]

    def get_file(self, path, local, **options):
        data = self.cat_file(path)
        with open(local, "wb") as file:
            file.write(data)

    def pipe_file(self, path, value, mode="overwrite", **options):
        def put():
            if mode == "create" and key in bucket.objects:
                raise FileExistsError(path)
            bucket.objects[key] = bytes(value)

        bucket, key = self._split(path)
        bucket.request("PUT", key, put)

    def put_file(self, local, path, **options):
        with open(local, "rb") as file:
            self.pipe_file(path, file.read())

    def cp_file(self, source, target, **options):
        self.info(source)
        (bucket, old), (_, new) = self._split(source), self._split(target)
        bucket.request("COPY", new, lambda: bucket.objects.update({new: bucket.objects[old]}))

    def rm_file(self, path):
        bucket, key = self._split(path)
        bucket.request("DELETE", key, lambda: bucket.objects.pop(key, None))

    def _open(self, path, mode="rb", **options):
        return _File(self, path, mode, **options)

    def _split(self, path):
        name, _, key = self._strip_protocol(path).partition("/")
        return Bucket.all[name], key

    def _list(self, path):
        bucket, key = self._split(path)
        prefix, entries = f"{key}/".lstrip("/"), {}
        for other, data in bucket.request("LIST", key, bucket.objects.copy).items():
            if other.startswith(prefix):
                name, is_folder, _ = other.removeprefix(prefix).partition("/")
                name = f"{bucket.name}/{prefix}{name}"
                entries[name] = _folder(name) if is_folder else _file(name, data)
        return list(entries.values())


class _File(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        return self.fs.cat_file(self.path, start, end)

    def _initiate_upload(self):
        self.parts = []

    def _upload_chunk(self, final=False):
        self.parts.append(self.buffer.getvalue())
        if final:
            self.fs.pipe_file(self.path, b"".join(self.parts))


def _file(name, data):
    return {"name": name, "type": "file", "size": len(data), "ETag": hashlib.md5(data).hexdigest()}


def _folder(name):
    return {"name": name, "type": "directory", "size": 0}


fsspec.register_implementation("objects", ObjectStore, clobber=True)
