site_name: l2ejax
site_description: Robust parametric fitting in JAX
theme: readthedocs
nav:
  - index.md
  - Fitting:
      - criteria.md
      - models.md
      - groups.md
      - predictors.md
      - curves.md
      - own-density.md
      - censoring.md
      - penalties.md
      - data.md
      - errors.md
      - reports.md
      - comparing.md
      - saving.md
      - plots.md
      - trimmed.md
  - At scale:
      - large-data.md
      - batches.md
      - jax.md
  - Other tools:
      - coming-from.md
      - scikit-learn.md
  - Reference:
      - api.md
      - methods.md
      - integrals.md
      - limits.md
      - architecture.md
  - Measurements:
      - speed.md
      - accuracy.md
      - benchmarks.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            docstring_options: { warn_missing_types: false }
