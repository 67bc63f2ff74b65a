"""Pipeline parallelism: a pass that cuts a lowered plan into stages, and the schedules that run them."""
