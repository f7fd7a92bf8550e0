"""Finding rows that are copies of other rows, so that each row is trained on once.

Start with `duplicates.find_duplicates`, which calls the other modules in this order:

1. `compared_files` lines up the files that a model was trained on and the files of this run.
2. `spilled_rows` writes each row's `identity` hash to disk, and reads the rows back grouped into `runs`.
3. `overlaps` decides which files hold copies, from the evidence in `repeat_counts` and `pair_counts`.
4. `matching` pairs each copied row with its original, and so gives every row a status.
5. `ingested` relates the files of this run to the entries of the ingest log.

`near_copies` is a separate check, for copies whose numbers were rounded. `late_labels` and `trained_labels`
keep a copy's values of the labels after the main one, for new rows and for trained rows.
"""
