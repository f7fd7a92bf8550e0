"""Joining a config and the model file that it names into a config that needs no file."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ctrflow.config.features import FeaturesConfig, Pooling
from ctrflow.config.model import Resolved
from ctrflow.config.schema import Config
from ctrflow.errors import InputError, quote
from ctrflow.hugectr.model_file.graph import Embedding, Graph, numbered
from ctrflow.hugectr.model_file.reading import ModelFile, read_model_file
from ctrflow.hugectr.model_file.sections import Notes
from ctrflow.hugectr.model_file.slots import assign_slots
from ctrflow.hugectr.model_file.solver import fill_train
from ctrflow.hugectr.options import SparseInputs


def with_model_file(
    config: Config, path: Path, dense: int, sparse: Sequence[str], has_gpu: Callable[[], bool]
) -> Config:
    """A copy of `config` with the graph, the training settings and the poolings of the file at `path`.

    `dense` is the number of dense values that the config's features give, and `sparse` has the names of its
    sparse features. `has_gpu` may import torch, so it is called only if the file asks for mixed precision.
    """
    notes = Notes()
    try:
        file = read_model_file(path, notes)
        _check_dense(file, dense, notes)
        embeddings = _embeddings(file, config.model.read_options().inputs, config.features, sparse, notes)
    except ValueError as error:
        raise InputError(f"{path}: {error}{'' if str(error)[-1] in '.?' else '.'}") from error
    features = _with_combiners(config.features, embeddings, notes)
    on_gpu = bool(file.solver.mixed_precision) and has_gpu()
    tables = [layer.optimizer for layer in file.embeddings]
    train = fill_train(config.train, file.solver, file.optimizer, tables, on_gpu, notes)

    strength = (file.loss.strength or 0) / (train.batch_size or file.solver.batchsize)
    if strength:
        notes.add("lambda: it is divided by the whole batch size, as HugeCTR does on one GPU.")
    graph = Graph(
        dense=file.data.dense.top,
        embeddings=embeddings,
        layers=tuple(file.layers),
        logit=file.loss.bottom[0],
        l1=strength if file.loss.regularizer == "L1" else 0,
        l2=strength if file.loss.regularizer == "L2" else 0,
    )
    resolved = Resolved(graph=graph.model_dump(mode="json"), notes=notes.lines())
    model = config.model.model_copy(update={"file": path.name, "resolved": resolved})
    return config.model_copy(update={"features": features, "model": model, "train": train})


def _check_dense(file: ModelFile, dense: int, notes: Notes) -> None:
    if file.reads_dense and dense != file.data.dense.dense_dim:
        raise ValueError(
            f"dense_dim is {file.data.dense.dense_dim}, but the config gives {dense}: its dense columns, and "
            "any count or target. Change the columns, or dense_dim and the widths that follow from it"
        )
    if not file.reads_dense and (dense or file.data.dense.dense_dim):
        notes.add_unused(quote(file.data.dense.top), "this does not lead to the loss")


def _embeddings(
    file: ModelFile, written: SparseInputs, config: FeaturesConfig, sparse: Sequence[str], notes: Notes
) -> tuple[Embedding, ...]:
    """The file's embedding layers, with the config's features assigned to their slots."""
    read = {layer.bottom for layer in file.embeddings}
    inputs = {each.top: each.slot_num for each in file.data.sparse if each.top in read}
    features = numbered(sparse)
    crosses = [feature for feature in features if feature.name not in config.names]
    slots = assign_slots(inputs, written, features, crosses, notes)
    return tuple(
        Embedding(
            top=layer.top,
            dim=layer.sparse_embedding_hparam.embedding_vec_size,
            mean=layer.sparse_embedding_hparam.combiner == 1,
            slots=slots[layer.bottom],
        )
        for layer in file.embeddings
    )


def _with_combiners(config: FeaturesConfig, embeddings: Sequence[Embedding], notes: Notes) -> FeaturesConfig:
    """Give each bag the pooling of the first embedding layer that reads it, unless the user chose one.

    Bags that share a table get the same pooling.
    """
    bags = dict(config.multi_hot)
    poolings: dict[str, Pooling] = {
        bag.vocabulary or name: bag.pooling for name, bag in bags.items() if "pooling" in bag.model_fields_set
    }
    for embedding in embeddings:
        wanted: Pooling = "mean" if embedding.mean else "sum"
        for name, slot_size in (
            (f.name, len(slot)) for slot in embedding.slots for f in slot if f.name in bags
        ):
            pooling = poolings.setdefault(bags[name].vocabulary or name, wanted)
            bags[name] = bags[name].model_copy(update={"pooling": pooling})
            where = f"combiner of {quote(embedding.top)}: approximated;"
            if pooling != wanted:
                notes.add(f"{where} {quote(name)} is pooled by {pooling}, since a column has one pooling.")
            elif embedding.mean and slot_size > 1:
                notes.add(f"{where} in its slot's mean, the bag {quote(name)} counts as one id.")
    return config.model_copy(update={"multi_hot": bags})
