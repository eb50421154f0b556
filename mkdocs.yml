site_name: gpuboost
site_description: Gradient boosting and random forests on reserved GPUs of a shared Dask cluster

nav:
  - Quick start: index.md
  - Concepts: concepts.md
  - User guide:
      - guide/index.md
      - guide/training.md
      - guide/data.md
      - guide/categories.md
      - guide/large-data.md
      - guide/sizing.md
      - guide/models.md
      - guide/serving.md
      - guide/ranking.md
      - guide/forests.md
      - guide/estimators.md
      - guide/search.md
      - guide/tuning.md
      - guide/reservations.md
      - guide/jobs.md
      - guide/faults.md
      - guide/from-xgboost.md
      - guide/from-lightgbm.md
  - Operator guide:
      - operating/deploying.md
      - operating/security.md
      - operating/sharing.md
      - operating/maintenance.md
      - operating/monitoring.md
  - Reference:
      - api.md
      - reference/parameters.md
      - reference/objectives.md
      - reference/files.md
      - reference/model-file.md
      - reference/commands.md
      - reference/configuration.md
      - reference/status.md
      - reference/limits.md
  - Performance: performance.md
  - Contributing: contributing.md

exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The pages load nothing from other hosts.
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            docstring_section_style: list
            extensions: [docs/griffe_extension.py]
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
