"""The work of `ctrflow.fit`: the training flow's steps, up to the evaluated bundle."""

from typing import Any

from ctrflow.data.profiling.stage import profiling_meanwhile
from ctrflow.experiments.experiment import Experiment
from ctrflow.experiments.recipe import ConfigLike, make_recipe
from ctrflow.experiments.split_rows import SplitRows
from ctrflow.features.engines import require_engine
from ctrflow.stages import using_stages
from ctrflow.tasks import steps
from ctrflow.tasks.training_summary import TrainingSummary
from ctrflow.training.planner.hardware import pick_device
from ctrflow.training.report import TrainingReport
from ctrflow.training.resolving import resolve_config


def fit_model(written: ConfigLike, data: Any = None) -> Experiment:
    """Trains and evaluates a model from scratch. `ctrflow.fit` describes the arguments."""
    with using_stages():
        recipe = make_recipe(written, data)
        require_engine(recipe.config.features)
        config = resolve_config(recipe.config, recipe.base)
        pick_device(config.train)  # a missing GPU is reported before the data is read

        source = steps.find_data(config, recipe.base)
        rows = steps.replay(config, steps.split(config, source), None)
        with profiling_meanwhile(rows):
            shards = steps.preprocess(config, rows, None)
        profile = steps.profile(rows)
        weights = steps.train(config, shards, None)
        caches = steps.build_cache(config, shards, weights)
        bundle = steps.export(config, rows, profile, shards, weights, caches, None)
        training = TrainingReport.read(weights)
        evaluation = steps.evaluate(config, bundle, rows, training)

        summary = TrainingSummary.read(rows, profile, caches, bundle, evaluation, training)
        return Experiment(recipe, SplitRows(config, source, rows), summary)
