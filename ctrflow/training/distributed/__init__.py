"""Training one model in several processes, which are called workers here.

`launch` starts the workers and watches them, `worker` is the program that each runs, and `process_group` has
the collective operations that the training loop calls. `torchrun` extends this to several machines.
"""
