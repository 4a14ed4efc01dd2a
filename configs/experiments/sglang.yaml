# The general search, on the installed SGLang's schedulers: `kvrig hunt sglang`. See docs/sglang.md.
version: 2
runtime: sim
subject: sglang
model: tiny-dense
search:
  vary: [layout, groups, pool, policies, workload, faults, timing, proxy]
