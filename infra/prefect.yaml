# The deployments of `ctrflow deploy`, for a team that keeps its deployments in a prefect.yaml:
#   MODEL=ads prefect deploy --all --prefect-file infra/prefect.yaml
# Here, schedules and the drift trigger come from this file and not from the pipeline's config.
name: ctrflow
pull:
  - prefect.deployments.steps.set_working_directory: {directory: /pipelines}

definitions:
  common: &common
    name: "{{ $MODEL }}"
    tags: ["ctrflow:{{ $MODEL }}"]
    parameters: {config: "/pipelines/{{ $MODEL }}.yaml"}
  training: &training {<<: *common, work_pool: {name: gpu, work_queue_name: training}}
  upkeep: &upkeep {<<: *common, work_pool: {name: gpu, work_queue_name: upkeep}}
  aliases: &aliases {<<: *common, work_pool: {name: gpu, work_queue_name: aliases}, parameters: {name: "{{ $MODEL }}"}}

deployments:
  - {<<: *training, entrypoint: ctrflow.flows.pipeline.train}
  - <<: *training
    entrypoint: ctrflow.flows.pipeline.retrain
    schedules: [{cron: "0 3 * * *", timezone: UTC, slug: config}]
    triggers:
      - name: "{{ $MODEL }}: retrain on drift"
        expect: [ctrflow.drift]
        match: {prefect.resource.id: "ctrflow.model.{{ $MODEL }}"}
        within: 21600 # the cool-down, in seconds
  - {<<: *training, entrypoint: ctrflow.flows.pipeline.tune}
  - {<<: *training, entrypoint: ctrflow.flows.upkeep.refresh_cache}
  - {<<: *upkeep, entrypoint: ctrflow.flows.upkeep.monitor, schedules: [{cron: "30 * * * *", timezone: UTC, slug: config}]}
  - {<<: *upkeep, entrypoint: ctrflow.flows.upkeep.score}
  - {<<: *upkeep, entrypoint: ctrflow.flows.upkeep.clean, schedules: [{cron: "0 5 * * 0", timezone: UTC, slug: config}]}
  - {<<: *aliases, entrypoint: ctrflow.flows.upkeep.promote}
  - {<<: *aliases, entrypoint: ctrflow.flows.upkeep.rollback}
