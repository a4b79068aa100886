site_name: hooked_tabular
strict: true
use_directory_urls: false # so that the built pages open straight from the disk
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
extra_css: [tables.css]
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warn_missing_types: false, returns_multiple_items: false }
            docstring_section_style: list
            # Members that only the package calls. tests/manual/test_reference.py wants all others.
            filters:
              - "!^_"
              - "!^(start|complete|embedded|run_stage|advance|finish|require_memory|running_order)$"
              - "!^(check_(classes|column|layer|layers|shape)|blocks_of|stage_of|path|points)$"
              - "!^(storage_bytes|filled_by|await_backward|in_run|ensemble|run_member|running)$"
              - "!^(ranking|trials|site_in|extra_repr|solve|for_extra|mark|adapter|hooked|held|kept)$"
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_labels: false
            show_source: false
nav:
  - Start:
      - Overview: index.md
      - tables.md
      - files.md
      - transformerlens.md
  - Explain a prediction:
      - page.md
      - influence.md
  - Find a mechanism:
      - hooks.md
      - effects.md
      - patching.md
      - circuits.md
      - lenses-and-probes.md
      - dictionaries.md
      - sweeps.md
      - pictures.md
  - Run a study:
      - many-tables.md
      - studies.md
      - long-studies.md
  - Bring a model:
      - models.md
      - bundled-models.md
      - estimators.md
      - own-model.md
  - Look up:
      - limits.md
      - performance.md
      - "API: models and data": api/core.md
      - "API: analyses": api/analyses.md
      - "API: your own model": api/custom.md
      - "API: figures and studies": api/studies.md
      - contributing.md
