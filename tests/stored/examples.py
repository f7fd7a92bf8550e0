"""Where the stored examples lie, and the project of synthetic clicks that they were all made from."""

import json
import shutil
from pathlib import Path

import torch

from ctrflow.config.loading import load_config
from ctrflow.kernels import Table, TableBatchedEmbedding

STORED = Path(__file__).parent
PROJECT = STORED / "project"
CONFIG = load_config(PROJECT / "ads.yaml")
ROWS = json.loads((PROJECT / "rows.json").read_text())
# For the example with live features. They come after its log, and before the rows that are asked for below.
EVENTS = [row | {"time": 1_701_000_000 + number, "clicked": number % 2} for number, row in enumerate(ROWS)]
ROWS_AFTER_EVENTS = [row | {"time": 1_701_001_000} for row in ROWS]
TABLES = [Table(10, 4), Table(5, 2, "mean")]
BAGS = torch.tensor([3, 9, 9, 0, 4]), torch.tensor([0, 1, 3, 3, 5])


def expected(example):
    """What the release that wrote an example computed with it."""
    return json.loads((STORED / f"{example}.json").read_text())


def with_a_new_day(folder):
    shutil.copytree(PROJECT, folder)
    shutil.copy(folder / "later/day-1.csv", folder / "logs")
    return folder


def with_a_vector(row):
    price = row["price"]
    return row | {"title": None if price is None else f"[{price}, {float(price) ** 2}]"}


def new_tables():
    return TableBatchedEmbedding(TABLES, "adam", lr=0.1, weight_decay=0.1)


def step(tables):
    (out := tables(*BAGS)).square().sum().backward()
    return out.tolist()
