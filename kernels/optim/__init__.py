"""The optimisers.

Each embedding optimiser is one file here, and one line in `rules.RULES`; `base.Rule` says what that file
declares. `flat` is the optimiser of the dense parameters.
"""
