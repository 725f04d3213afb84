site_name: manyheads
use_directory_urls: false  # so that the site also opens from a folder
theme:
  font: false
  features: [navigation.sections, content.code.copy]
extra_css: [style.css]
markdown_extensions:
  - pymdownx.highlight:
      default_lang: text
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      toc_depth: 3
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {warnings: false, returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
nav:
  - Tour: index.md
  - Tutorials: [tutorials/four-classes.md, tutorials/lightning.md, tutorials/sweep.md, tutorials/table.md]
  - With PyTorch: [heads.md, fitting.md, probabilities.md, your-project.md, hugging-face.md, large-models.md, sampler.md]
  - With data: [your-data.md, text-and-images.md, after-the-fit.md, command-line.md, scikit-learn.md]
  - Reference: [api.md, keys.md, reference.md, benchmarks.md]
  - Inside: [how-it-works.md, code-map.md]
