site_name: fbls_jax
site_description: Multi-task optimisation for JAX, as pure Optax transformations.
use_directory_urls: false  # So that site/index.html opens without a server.
hooks: [docs/hooks.py]
watch: [README.md, CHANGELOG.md, fbls_jax]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: source/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - getting-started.md
  - examples.md
  - choosing.md
  - Recipes:
      - The optimiser: recipes.md
      - recipes/tasks.md
      - recipes/frameworks.md
      - recipes/precision.md
      - recipes/devices.md
      - recipes/migrating.md
  - method.md
  - published.md
  - weightings.md
  - pareto.md
  - models.md
  - benchmarks.md
  - faq.md
  - API reference:
      - Overview: api.md
      - api/fb.md
      - api/weightings.md
      - api/pareto.md
      - api/models.md
      - api/linen.md
      - api/nnx.md
  - contributing.md
  - changelog.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            separate_signature: true
            show_root_toc_entry: false
            show_source: false
            summary: {classes: true, functions: true}
