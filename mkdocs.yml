site_name: nljax
site_description: Learn how an adversary chooses, then defend against it.
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

nav:
  - Home: README.md
  - Tutorials:
      - tutorial-study.md
      - tutorial-roster.md
  - Guides:
      - estimating.md
      - study.md
      - simulate.md
      - planning.md
      - fit.md
      - choice.md
      - defend.md
      - roster.md
      - dynamic.md
      - transformations.md
      - scale.md
      - compiling.md
  - Notebooks:
      - notebooks/convergence.ipynb
      - notebooks/nesting.ipynb
      - notebooks/attackers.ipynb
      - notebooks/defence.ipynb
      - notebooks/learning.ipynb
      - notebooks/dynamic.ipynb
      - notebooks/patrol.ipynb
  - Reference:
      - api.md
      - glossary.md
      - mathematics.md
      - benchmarks.md
      - architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md

exclude_docs: /hooks.py
hooks: [docs/hooks.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions: [pymdownx.superfences, { toc: { permalink: true } }]
plugins:
  - search
  - mkdocs-jupyter: { include: ["*.ipynb"] }
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            show_if_no_docstring: true
            filters: ["!^_"]
            docstring_section_style: list
