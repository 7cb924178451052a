# `make docs` builds the site into build/site. It and its pages use no network.
site_name: Headrace
site_description: Keeps PyTorch training fed.
site_dir: build/site
strict: true
# So that the pages also open as plain files.
use_directory_urls: false
hooks: [docs/_hooks/outside.py]
exclude_docs: /_hooks/
not_in_nav: /repository/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false # which it would fetch
  navigation_depth: 3
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc:
      permalink: true
      # GitHub's anchors
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/typed]
          options:
            # The first reads the `#:` comments of attributes.
            extensions: [griffe_sphinx, docs/_hooks/maps.py]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_toc_entry: false
            show_source: false
            docstring_section_style: list

nav:
  - index.md
  - tutorial.md
  - Guides:
      - guides/dataloader.md
      - guides/other-trainers.md
      - guides/command.md
      - guides/custom.md
      - guides/streams.md
      - guides/transforms.md
      - guides/large-data.md
      - guides/language-models.md
      - guides/science.md
      - guides/training.md
      - guides/evaluation.md
      - guides/weights.md
      - guides/clusters.md
      - guides/monitoring.md
      - guides/parallel.md
      - guides/lbann.md
  - Concepts:
      - concepts/order.md
      - concepts/resources.md
      - concepts/guarantees.md
      - concepts/architecture.md
  - Formats:
      - formats/index.md
      - formats/images.md
      - formats/arrays.md
      - formats/tables.md
  - Reference:
      - API:
          - reference/api/stages.md
          - reference/api/transforms.md
          - reference/api/trainer.md
          - reference/api/initializers.md
          - reference/api/store.md
          - reference/api/pipeline.md
      - reference/run-folder.md
      - reference/checkpoints.md
      - reference/benchmarks.md
  - limits.md
  - repository/CHANGELOG.md
  - repository/CONTRIBUTING.md
