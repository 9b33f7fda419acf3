# `mkdocs build --strict` writes the manual to build/manual. Neither it nor its pages use the network.
site_name: ukernel
site_dir: build/manual
use_directory_urls: false  # so that the pages can be opened as files
exclude_docs: /hooks/

theme:
  name: readthedocs
  highlightjs: false  # it would come from the network; Pygments colours the code instead
  navigation_depth: 2
extra_css: [manual.css]

hooks:
  - docs/hooks/repository.py
  - docs/hooks/reference.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {toc_depth: 2}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - Guides:
      - guides/numpy.md
      - guides/library.md
      - guides/backend.md
      - guides/deploy.md
      - models.md
  - "Reference: using":
      - lifecycle.md
      - operators.md
      - fusion.md
      - loops.md
      - export.md
      - tuning.md
      - cli.md
      - platforms.md
      - performance.md
      - glossary.md
      - SECURITY.md
      - CHANGELOG.md
  - "Reference: extending":
      - dispatch.md
      - authoring.md
      - backends.md
      - native.md
      - kernels.md
      - plans.md
      - conformance.md
  - "Reference: API":
      - api/ukernel.md
      - api/operators.md
      - api/selectors.md
      - api/vector.md
      - api/testing.md
      - api/toolkit.md
  - Internals:
      - architecture.md
      - CONTRIBUTING.md
