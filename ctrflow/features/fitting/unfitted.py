"""Turning a config into the features that are to be fitted."""

from collections.abc import Sequence

from ctrflow.config.features import CategoricalOptions, FeaturesConfig, IdOptions
from ctrflow.data.values.columns import Column
from ctrflow.features.fitting.automatic import with_live_columns
from ctrflow.features.operators import AnyCoder, Buckets, Calendar, Codes, Count, Hashing, Target, Vocabulary
from ctrflow.features.operators.scaling import DenseFeature
from ctrflow.features.operators.vectors import VectorFeature
from ctrflow.features.state import Constant, FittedFeatures, IdStatistic, SparseFeature


def unfitted(config: FeaturesConfig, columns: Sequence[Column], tasks: int = 1) -> FittedFeatures:
    """Returns the features that the config describes, with empty vocabularies and neutral scalers.

    `columns` must include those of `feature_columns`. A column with `target` gets a click rate for each of
    the model's `tasks`.
    """
    config = with_live_columns(config, columns)
    column = {column.name: column for column in columns}
    coders: list[AnyCoder] = []
    sparse: list[SparseFeature] = []
    statistics: list[IdStatistic] = []

    def add(coder: AnyCoder) -> int:
        coders.append(coder)
        return len(coders) - 1

    def add_ids(names: Sequence[str], coder: int, options: CategoricalOptions, leads: bool = True) -> None:
        feature = SparseFeature(columns=tuple(column[name] for name in names), coder=coder, leads=leads)
        if options.embed:
            sparse.append(feature)
        if options.count:
            statistics.append(IdStatistic(feature=feature, operator=Count()))
        if options.target:
            target = Target(smoothing=options.smoothing)
            statistics.extend(
                IdStatistic(feature=feature, operator=target, task=task) for task in range(tasks)
            )

    # The coder of each column that does not borrow another column's vocabulary.
    owned = {
        name: add(_coder(options)) for name, options in config.id_columns.items() if not options.vocabulary
    }
    leaders = {_leader(config, owner) for owner in owned}
    for name, options in config.categorical.items():
        add_ids([name], owned[options.vocabulary or name], options, name in leaders)
    for cross in config.crosses:
        add_ids(cross.columns, add(_coder(cross)), cross)
    for name, dense in config.dense.items():
        if dense.buckets:
            edges = (
                Buckets(edges=dense.buckets)
                if isinstance(dense.buckets, tuple)
                else Buckets(quantiles=dense.buckets)
            )
            sparse.append(SparseFeature(columns=(column[name],), coder=add(edges)))
    for name, time in config.times.items():
        for part in dict.fromkeys(time.parts):
            sparse.append(
                SparseFeature(columns=(column[name],), coder=add(Calendar(part=part, zone=time.zone)))
            )
    for name, bag in config.multi_hot.items():
        shape = bag.model_dump(include={"pooling", "first", "last"})
        coder = owned[bag.vocabulary or name]
        sparse.append(SparseFeature(columns=(column[name],), coder=coder, leads=name in leaders, **shape))
    for name, sequence in config.sequences.items():
        coder = owned[sequence.vocabulary or name]
        # A model without attention pools a sequence, and all the bags of one table are pooled in one way.
        pooling = next((bag.pooling for bag in sparse if bag.is_bag and bag.coder == coder), "mean")
        shape = {"pooling": pooling, "last": sequence.last, "is_sequence": True}
        sparse.append(SparseFeature(columns=(column[name],), coder=coder, leads=name in leaders, **shape))
    for details in (one for one in columns if one.holds_details):
        sparse.append(SparseFeature(columns=(details,), coder=add(Codes(size=details.codes or 0))))
    return FittedFeatures(
        dense=tuple(
            DenseFeature(column=column[name], **options.model_dump(exclude={"buckets", "serve_as"}))
            for name, options in config.dense.items()
        ),
        statistics=tuple(statistics),
        vectors=tuple(
            VectorFeature(column=column[name], scale=options.scale)
            for name, options in config.vectors.items()
        ),
        sparse=tuple(sparse),
        coders=tuple(coders),
        constants=tuple(Constant(column=column[name], value=v) for name, v in config.served_as.items()),
    )


def _leader(config: FeaturesConfig, owner: str) -> str:
    """Returns the name of the column that leads the vocabulary which `owner` defines.

    A categorical column leads in preference to a bag, since the bag is likely to be that column's history.
    """
    if owner in config.categorical:
        return owner
    return next((name for name, options in config.categorical.items() if options.vocabulary == owner), owner)


def _coder(options: IdOptions) -> AnyCoder:
    if options.hash:
        return Hashing(buckets=options.hash)
    if options.codes:
        return Codes(size=options.codes)
    return Vocabulary(**options.model_dump(include={"min_count", "max_size", "unknown_buckets"}))
