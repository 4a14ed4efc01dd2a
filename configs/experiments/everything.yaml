# The general search: `kvrig hunt everything`. Each scenario picks its own value for all of these.
version: 2
runtime: sim
search:
  vary: [layout, groups, pool, policies, workload, faults, timing]
