"""The operations that models and optimizers are made of.

Each has a module here, with its plain reference in torch. `cpu.py` and `triton/` hold faster kernels for some of them,
and `dispatch.py` says which run. So no caller tests for a device.
"""
