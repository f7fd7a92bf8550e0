"""Reading, checking, deduplicating and splitting raw rows. Private.

Rows pass through the sub-packages in this order: `sources` finds the files, `readers` cuts them into raw
cells, `values` checks the cells, `dedup` finds the copies, and `splitting` writes the train, validation and
test parts. `incremental` records what a model was trained on, `profiling` describes a split, `inference`
guesses a first config, and `storage` holds the on-disk structures that the others share.
"""
