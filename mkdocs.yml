site_name: gradjax
theme: readthedocs
nav:
  - Tutorial: tutorial.md
  - Overview: index.md
  - Recipes: recipes.md
  - A run that looks after itself: supervise.md
  - Mixed precision: mixed-precision.md
  - Spikes: spikes.md
  - Metrics: metrics.md
  - When a run goes wrong: when-a-run-goes-wrong.md
  - Activations and attention logits: activations.md
  - Finding where a NaN is born: check-numerics.md
  - Accumulation and a batch that grows: batch-size.md
  - Noise scale: noise-scale.md
  - Sharding and several hosts: sharding.md
  - Checkpoints: checkpoints.md
  - Balancing losses: balancing-losses.md
  - In another trainer: other-trainers.md
  - Coming from optax: from-optax.md
  - Coming from PyTorch: from-pytorch.md
  - Performance: performance.md
  - Architecture: architecture.md
  - API reference: api.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            separate_signature: true
            heading_level: 2
validation:
  omitted_files: warn
  anchors: warn
