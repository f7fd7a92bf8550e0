"""The pipeline: raw logs in, a judged model version out."""

from pathlib import Path

from prefect import flow

from ctrflow.config.schema import Config
from ctrflow.data.quarantine import QUARANTINE
from ctrflow.data.split import SplitSummary
from ctrflow.evaluation.report import Evaluation
from ctrflow.evaluation.stage import PLOTS
from ctrflow.flows.result import Rows, RunResult
from ctrflow.registry.versions import CHALLENGER, open_model
from ctrflow.tasks import stages
from ctrflow.tasks.run_log import StageFolders
from ctrflow.training.cache_report import CacheReport
from ctrflow.training.report import TrainingReport


@flow(name="ctrflow-train", flow_run_name="{config.name}", persist_result=False)
def train(config: Config, base: Path) -> RunResult:
    """`base` is the folder that the config's data path counts from."""
    source = stages.find_data(config, base)
    rows = stages.split(config, source)
    profile = stages.profile(rows)
    stages.check_schema(config, source, rows, profile)
    shards = stages.preprocess(config, rows)
    weights = stages.train(config, shards)
    caches = stages.build_cache(config, shards, weights)
    bundle = stages.export(config, rows, profile, shards, weights, caches)
    evaluation = stages.evaluate(config, bundle, rows, weights)
    version = stages.register(config, StageFolders(rows, profile, weights, caches, bundle, evaluation))
    verdict = stages.gate(config, version, source, rows)

    data, found = SplitSummary.read(rows), Evaluation.read(evaluation)
    with open_model(config.name) as model:
        return RunResult(
            name=config.name,
            version=version,
            promoted=verdict.outcome == "promoted",
            outcome=verdict.outcome,
            reason=verdict.reason,
            checks=verdict.checks,
            champion=model.alias(),
            challenger=model.alias(CHALLENGER),
            bundle=bundle,
            profile=profile,
            plots=evaluation / PLOTS,
            rows=Rows(**data.rows),
            bad_rows=data.bad_rows,
            quarantine=rows / QUARANTINE if data.bad_rows else None,
            withheld_rows=data.withheld_rows,
            weight=found.weight,
            metrics=found.metrics,
            users=found.users,
            slices=found.slices,
            importance=found.importance,
            trained_on=TrainingReport.read(weights).path,
            cache=CacheReport.read(caches).caches,
        )
