"""The program: tracing, gradients, repeated regions and symbolic shapes.

A `Scan` is a region of the graph that runs for several rounds: a user's time steps, the micro-batches of `accumulate`,
or a model's layers. Its nodes stay in the one node list and carry the scan's number, so every pass treats them as
ordinary nodes whose costs are weighted by the rounds. A carried value has one layout, which may be partial. The
gradient of a scan is a scan in reverse (`spmd/graph/gradients.py`).

In a scan over layers, a value may be *layered*: each round has an array of its own, as with weights and saved
activations. The forward pass, the backward pass and the update are separate scans over the same layers. Memory and time
are predicted from that form. `spmd/planner/layers.py` cuts such scans into two classes with strategies of their own, or
into single layers when the plan is to run, so the executor sees only ordinary arrays. Layers within a loop over
micro-batches are written out before lowering, since a pipeline cuts between them.
"""
