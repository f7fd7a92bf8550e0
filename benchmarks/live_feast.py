"""Time Feast's online lookup of the features that live_serving.py gives 500 candidates.

python benchmarks/live_feast.py FOLDER [--valkey 127.0.0.1:6379]

It needs `pip install "feast[redis]"`, and not ctrflow. Feast holds eight numbers for each user, item, and
pair of user and category, and each user's last 20 items. It is called in this process, with its registry
cached, and the user's own features are asked for once. Only the lookup is timed, and no scoring.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from feast import Entity, FeatureStore, FeatureView, Field, FileSource, RepoConfig, ValueType
from feast.types import Array, Float32, Int64
from live_rows import CATEGORIES, ITEMS

CANDIDATES, REQUESTS, STORED_USERS = 500, 200, 2000
NUMBERS = [f"number_{number}" for number in range(8)]


def filled_store(folder: Path, online_store: dict[str, str], rng: np.random.Generator) -> FeatureStore:
    config = RepoConfig(
        project="live",
        provider="local",
        registry={"path": str(folder / "registry.db"), "cache_ttl_seconds": 0},  # 0 means for ever
        online_store=online_store,
        entity_key_serialization_version=3,
    )
    store, sizes = FeatureStore(config=config), {"user": STORED_USERS, "item": ITEMS, "category": CATEGORIES}
    entities = {name: Entity(name=name, value_type=ValueType.INT64) for name in sizes}
    for view, keys in {"users": ["user"], "items": ["item"], "pairs": ["user", "category"]}.items():
        rows = pd.MultiIndex.from_product([range(sizes[key]) for key in keys], names=keys).to_frame(False)
        rows[NUMBERS], rows["time"] = rng.random((len(rows), len(NUMBERS))), pd.Timestamp.now("UTC")
        schema = [Field(name=name, dtype=Int64 if name in keys else Float32) for name in keys + NUMBERS]
        if view == "users":
            rows["history"] = rng.integers(ITEMS, size=(len(rows), 20)).tolist()
            schema.append(Field(name="history", dtype=Array(Int64)))
        rows.to_parquet(path := folder / f"{view}.parquet")
        source, own = FileSource(path=str(path), timestamp_field="time"), [entities[key] for key in keys]
        store.apply([*own, FeatureView(name=view, entities=own, schema=schema, source=source)])
        store.write_to_online_store(view, rows)
    return store


def time_lookups(store: FeatureStore, rng: np.random.Generator) -> float:
    """Returns the median seconds for one request's features."""
    of_user = [f"users:{name}" for name in (*NUMBERS, "history")]
    of_candidates, seconds = [f"{view}:{name}" for view in ("items", "pairs") for name in NUMBERS], []
    for user in rng.integers(STORED_USERS, size=REQUESTS).tolist():
        items = rng.choice(ITEMS, CANDIDATES, replace=False)
        ids = {"user": [user] * CANDIDATES, "item": items.tolist(), "category": (items % CATEGORIES).tolist()}
        began = time.perf_counter()
        store.get_online_features(of_user, {"user": [user]}).to_dict()
        found = store.get_online_features(of_candidates, ids, full_feature_names=True).to_dict()
        seconds.append(time.perf_counter() - began)
        assert not any(None in values for values in found.values())
    return float(np.median(seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=lambda path: Path(path).resolve())
    parser.add_argument("--valkey", metavar="HOST:PORT")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    stores = {"SQLite": {"type": "sqlite", "path": str(options.folder / "SQLite" / "online.db")}}
    if options.valkey:
        stores["Valkey"] = {"type": "redis", "connection_string": options.valkey}
    for name, online_store in stores.items():
        (folder := options.folder / name).mkdir(parents=True, exist_ok=True)
        print(
            f"{name}: {1000 * time_lookups(filled_store(folder, online_store, rng), rng):.1f} ms", flush=True
        )


if __name__ == "__main__":
    main()
