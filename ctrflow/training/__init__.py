"""The train stage, from encoded shards to a model's weights. Private.

`stage.train_model` is the entry point. `planner/` chooses where the tables go, `tables/` holds them,
`loading/` makes batches, and `loop/` trains on those. `checkpoints/` saves the state, `distributed/` runs
several processes, and `custom/` imports and checks a user's model.
"""
