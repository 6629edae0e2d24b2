site_name: ltk_jax
site_description: Learning the kernel in JAX
use_directory_urls: false
theme:
  name: readthedocs
  navigation_depth: 2
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: "*.py*"
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {warnings: false} # One entry often covers several parameters.
            docstring_section_style: list
            extensions: [docs/api/fence_examples.py]
            show_bases: false
            show_root_toc_entry: false
            show_source: false
nav:
  - index.md
  - choosing.md
  - Using it:
      - estimators.md
      - tables.md
      - defaults.md
      - uncertainty.md
      - tuning.md
      - plots.md
      - saving.md
      - precision.md
      - troubleshooting.md
      - datasets.md
  - The problems:
      - mkl.md
      - kernels.md
      - continuous.md
      - continuous-certificate.md
      - multitask.md
      - sparse.md
      - covariates.md
      - survival.md
      - many-targets.md
      - constraints.md
      - experiments.md
  - Scale and speed:
      - large-problems.md
      - many-rows.md
      - devices.md
      - benchmarks.md
      - speed.md
  - Inside:
      - extending.md
      - mathematics.md
      - architecture.md
  - Reference:
      - api/fits.md
      - api/estimators.md
      - api/tuning.md
      - api/plot.md
      - api/kernels.md
      - api/operators.md
      - api/constraints.md
      - api/losses.md
      - api/penalty.md
      - api/tasks.md
      - api/dual.md
      - api/datasets.md
