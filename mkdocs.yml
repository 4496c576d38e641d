site_name: jrnn
site_description: Recurrent layers, CTC and transducers for JAX and Flax, with fused GPU kernels.
use_directory_urls: false # so that site/index.html opens without a server

nav:
  - Getting started: index.md
  - Speed up any scan: scan.md
  - Guide:
      - Cells and layers: cells.md
      - Masks, resets and streaming: masks.md
      - Types and precision: precision.md
      - Flax: flax.md
      - CTC: ctc.md
      - Decoding: decoding.md
      - Transducers: transducers.md
      - Writing a cell: writing-a-cell.md
      - Moving from other libraries: migrating.md
      - Transforms and many devices: devices.md
  - Speed:
      - When the kernels run: limits.md
      - Benchmarks: benchmarks.md
      - How the kernels work: kernels.md
  - Reference:
      - Examples: examples.md
      - API reference: api.md

theme:
  name: material
  font: false # the reader's own fonts: the site fetches nothing
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [style.css]

markdown_extensions:
  - admonition
  - attr_list
  - tables
  - toc:
      permalink: true
  - pymdownx.details
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options: # what a function returns is told in one paragraph
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
