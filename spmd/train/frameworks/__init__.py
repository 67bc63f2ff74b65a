"""A named strategy in the words of the trainers that people run: Megatron-LM and torchtitan.

The settings were read against the source of both releases. `make test-peers` installs them and runs their code on the
CPU. No training step has been run.

- Megatron-LM: 16, by its parser, `validate_args` and config classes; 16
- torchtitan: 10, by `ConfigLoader` and its validation; all 16 flavors

For each loaded export, one rank's process groups are formed on a fake backend and must equal the mesh's. Micro-batches,
cuts and dtype must match too. Each model must have as many parameters as in transformers.

Megatron-LM runs there on Python 3.11, with stand-ins for two features of 3.12, for the GPU and for Transformer Engine.
Its own unfused layers are built. torchtitan runs on PyTorch 2.13, with stand-ins for two names of a later release.
"""
