site_name: Vitrify
site_description: An inference compiler for PyTorch
site_dir: build/site
strict: true
# So that the site also opens from its folder, with no server.
use_directory_urls: false
hooks: [scripts/docs/site.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

nav:
  - Getting started: index.md
  - Guides:
      - guides/diffusion.md
      - guides/language-models.md
      - guides/ocr-and-detection.md
      - guides/embeddings.md
      - guides/shipping.md
      - migrating.md
  - Compiling:
      - usage.md
      - pipelines.md
      - gpu.md
      - quantization.md
      - bench.md
      - reports.md
      - troubleshooting.md
  - Saved programs:
      - export.md
      - applications.md
      - deployment.md
      - native.md
  - Reference:
      - options.md
      - production.md
      - performance.md
      - operations.md
      - api/python.md
      - api/c.md
      - api/cpp.md
      - file-format.md
      - repository/CHANGELOG.md
  - Internals:
      - architecture.md
      - internals/front-ends.md
      - internals/optimizations.md
      - internals/kernels.md
      - internals/gpu-testing.md
      - repository/CONTRIBUTING.md
