"""Labels whose clicks lie in files of their own (`data.events`), and are joined to the logs by `data.id`.

`files` reads the click files, `matching` labels rows with the clicks, and `report` says how that went.
"""
