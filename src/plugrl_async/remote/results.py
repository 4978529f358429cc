"""The message that carries a host's results to its client.

A flat info of numbers travels as one packed record per row, under the id of its schema. Every
other info, and every final info, travels as data in `extras`. For a client that offers
`packed-frames`, large pictures travel packed: the final observations first, with env ids as slots.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from plugrl_async._base.spaces import Tree
from plugrl_async.protocol import codec, frames
from plugrl_async.protocol.observation import large_pictures, picture_packer
from plugrl_async.remote.wire import from_data, to_data
from plugrl_async.transitions import infos as batching
from plugrl_async.vector.delivery import Delivery
from plugrl_async.vector.shared.info_layouts import Layout, read_one
from plugrl_async.vector.shared.rows import count
from plugrl_async.vector.table import Table

_EXTRAS = {"info": dict, "final_info": dict, "block_info": tuple, "refused": str}
_MAX_RECORD = 192  # bytes
_NUMPY_KINDS: list[type] = [*(np.dtype(code).type for code in "bBhHiIfd"), np.int64, np.uint64]
_NAMES: dict[type, str] = {kind: f"builtins.{kind.__name__}" for kind in (bool, int, float)}
_NAMES |= {kind: f"numpy.{kind.__name__}" for kind in _NUMPY_KINDS}
_KINDS = {name: kind for kind, name in _NAMES.items()}


def _record(layout: Layout) -> np.dtype:
    return np.dtype([(f"f{k}", kind) for k, (_, kind, _) in enumerate(layout)])


def _schema_id(layout: Layout) -> int:
    """A digest, so that all hosts of a client agree on it. 0 if the layout cannot be packed."""
    if any(kind not in _NAMES for _, kind, _ in layout) or _record(layout).itemsize > _MAX_RECORD:
        return 0
    return int.from_bytes(hashlib.blake2b(repr(layout).encode(), digest_size=7).digest()) + 1


class ResultPacker:
    """One for each client, which is told each schema once."""

    def __init__(self, tree: Tree, packs_frames: bool) -> None:
        self._told: dict[int, tuple[int, np.dtype | None]] = {}
        self._pictures, self._packer = picture_packer(tree, packs_frames)

    def pack(self, delivery: Delivery) -> dict[str, Any]:
        table, rows, ids = delivery.table, delivery.rows, delivery.ids()
        finals = np.flatnonzero(delivery.ended & table.same_step)
        picked = np.concatenate([rows.shown[ids], rows.final_row(finals)])
        extras = {
            i: {key: extra[key] for key in ("info", "block_info", "refused") if key in extra}
            for i, extra in delivery.extras.items()
        }
        for i in finals.tolist():
            extras.setdefault(i, {})["final_info"] = delivery.last_info(i)
        message = {
            "type": "rows",
            "ids": ids,
            "finals": finals,
            "obs": [
                to_data(column[picked]) if leaf.opaque else codec.Gather(column, picked, leaf.shape)
                for leaf, column in zip(table.tree.leaves, rows.obs, strict=True)
            ],
            "flags": delivery.flags[:4, ids],
            **{name: getattr(rows, name)[ids] for name in ("reward", "steps", "seconds")},
            **self._infos(delivery, ids, extras),
            "extras": to_data(extras),
        }
        if self._packer is not None:
            picked = np.roll(picked, len(finals))  # a final frame follows on the last one sent
            pictures = [picture.gather(rows.obs, picked) for picture in self._pictures]
            if packed := self._packer.pack(np.concatenate([finals, ids]), pictures):
                message[frames.KEY] = packed
                for picture in self._pictures:
                    message["obs"][picture.leaf] = None
        return message

    def _infos(self, delivery: Delivery, ids: np.ndarray, extras: Any) -> dict[str, Any]:
        numbers, new, width = delivery.rows.schema[ids], [], 0
        schema_ids, packed = np.zeros(len(ids), np.int64), np.zeros((len(ids), _MAX_RECORD), "u1")
        for layout, (number, columns) in delivery.table.schemas.items():
            if not len(places := np.flatnonzero(numbers == number)):
                continue
            if number not in self._told:
                schema_id = _schema_id(layout)
                self._told[number] = schema_id, _record(layout) if schema_id else None
                if schema_id:
                    new.append([schema_id, [[key, _NAMES[kind]] for key, kind, _ in layout]])
            schema_ids[places], record = self._told[number]
            if record is None:
                for i in ids[places].tolist():
                    extras.setdefault(i, {})["info"] = delivery.info(i)
                continue
            records = np.empty(len(places), record)
            for k, column in enumerate(columns):
                records[f"f{k}"] = column[ids[places]]
            packed[places, : record.itemsize] = records.view("u1").reshape(len(places), -1)
            width = max(width, record.itemsize)
        return {"schema": schema_ids, "info": packed[:, :width], "schemas": new}


class ResultReader:
    def __init__(self, table: Table) -> None:
        self._table = table
        pictures = large_pictures(table.tree)
        self._packed_leaves = sorted({picture.leaf for picture in pictures})
        self.frame_bytes = sum(picture.size for picture in pictures)  # of one row
        self._layouts: dict[int, tuple[Layout, np.dtype]] = {}

    def read(self, message: Mapping[str, Any], ids: np.ndarray, offset: int) -> None:
        """File a host's results for `ids`, which are running. It is safe to repeat."""
        table, rows = self._table, self._table.rows
        extras = {i + offset: extra for i, extra in from_data(message["extras"]).items()}
        finals = message["finals"] + offset
        if not {*extras, *finals.tolist()} <= set(ids.tolist()):
            raise ValueError("it has extras for envs that it does not deliver")
        for i, extra in extras.items():
            self._check_extra(i, extra)
        targets = np.concatenate([rows.shown[ids] ^ 1, rows.final_row(finals)])
        packed = (
            self._read_frames(message[frames.KEY], targets, finals) if frames.KEY in message else ()
        )
        for k, (leaf, data) in enumerate(zip(table.tree.leaves, message["obs"], strict=True)):
            if k not in packed:
                rows.obs[k][targets] = (
                    from_data(data) if leaf.opaque else leaf.convert(data, "obs", targets.shape)
                )
        for name in ("flags", "reward", "steps", "seconds"):
            column = rows.flags[:4] if name == "flags" else getattr(rows, name)
            if message[name].shape != (*column.shape[:-1], len(ids)):
                raise ValueError(f"{name} has the wrong shape")
            column[..., ids] = message[name]
        self._read_infos(message, ids, extras)
        table.extras.update(extras)

    def _check_extra(self, env_id: int, extra: Any) -> None:
        """Now, as nothing else reads it before the user's own call does."""
        kinds = {key: type(value) for key, value in extra.items()}
        if type(env_id) is not int or not kinds.items() <= _EXTRAS.items():
            raise ValueError(f"it has extras of the wrong kind for env {env_id}")
        if block := extra.get("block_info"):
            (size, infos), block_starts = block, self._table.block_starts
            if (
                block_starts is None
                or type(size) is not int
                or size != count(block_starts == env_id)
            ):
                raise ValueError(f"env {env_id} is not the first of a block of {size!r:.20}")
            batching.widen(infos, slice(size), size)
            batching.split(infos, size - 1)

    def _read_frames(self, unpacked: np.ndarray, targets: np.ndarray, finals: np.ndarray) -> Any:
        """Returns the leaves that they fill."""
        if len(unpacked) != len(targets):
            raise ValueError("it has frames for another number of rows")
        columns = [self._table.rows.obs[k] for k in self._packed_leaves]
        for column, values in zip(columns, frames.split(unpacked, [c.shape[1:] for c in columns])):
            column[np.roll(targets, len(finals))] = values
        return self._packed_leaves

    def _read_infos(self, message: Mapping[str, Any], ids: np.ndarray, extras: Any) -> None:
        table, schema_ids = self._table, message["schema"].reshape(ids.shape)
        for schema_id, columns in message["schemas"]:
            layout = tuple((key, _KINDS[kind], None) for key, kind in columns)
            self._layouts[schema_id] = layout, _record(layout)
            if (fields := table.fields_for(layout)) is not None:
                table.schemas[layout] = len(table.schemas) + 1, [np.zeros(*f) for f in fields]
        table.rows.schema[ids] = 0
        for schema_id in set(schema_ids.tolist()) - {0}:
            (layout, record), chosen = self._layouts[schema_id], schema_ids == schema_id
            records = message["info"][chosen, : record.itemsize].view(record)[:, 0]
            columns = [records[f"f{k}"] for k in range(len(layout))]
            if layout in table.schemas:
                table.rows.schema[ids[chosen]], targets = table.schemas[layout]
                for target, column in zip(targets, columns):
                    target[ids[chosen]] = column
            else:
                for k, i in enumerate(ids[chosen].tolist()):
                    extras.setdefault(i, {})["info"] = read_one(layout, iter(columns), k)
