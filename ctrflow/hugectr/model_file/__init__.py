"""Reading and checking HugeCTR's JSON model files, without torch. `ctrflow.hugectr.network` builds the model.

As in HugeCTR, a layer's inputs are its bottoms, and its outputs are its tops. A sparse input has slots, and
an embedding layer pools the ids of each slot into one embedding.
"""
