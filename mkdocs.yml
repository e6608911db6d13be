site_name: torch2jax
site_description: Call real PyTorch code from JAX as if it were a JAX function
# So that site/index.html works when opened as a file.
use_directory_urls: false

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, toc.integrate]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [style.css]

nav:
  - The four rules: index.md
  - Guides:
      - Functions: functions.md
      - Gradients, Hessians and vmap: transformations.md
      - Modules: modules.md
      - State: state.md
      - Random numbers: randomness.md
      - recipes.md
      - Fine-tuning with LoRA: fine-tuning.md
      - Flax NNX and Equinox: layers.md
      - shapes.md
      - Linear operators: linear-operators.md
      - Cache, profiler, Linen, Haiku: jax-tools.md
      - devices.md
      - FallbackWarning: old-style.md
      - JAX inside torch: jax2torch.md
      - migration.md
  - Reference:
      - options.md
      - errors.md
      - limits.md
      - corner-cases.md
      - guarantees.md
      - conformance.md
      - zoo.md
      - performance.md
      - api.md
  - Contributing:
      - architecture.md
      - contributing/gpu.md
      - contributing/conformance.md
      - contributing/zoo.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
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
            docstring_section_style: list
            heading_level: 3
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
