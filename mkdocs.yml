# `nox -s docs` builds this site. docs/mkdocs_hooks.py adds the navigation and the reference.
site_name: enfold
strict: true
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/mkdocs_hooks.py]
watch: [README.md, runtime, middleware]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The theme's fonts would come from another host.
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
extra_css: [site.css]

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [runtime, middleware]
          options:
            docstring_section_style: list
            extensions: [docs/griffe_members.py]
            filters: ["!^_", "!^runner$"]
            line_length: 80
            members_order: source
            merge_init_into_class: true
            show_overloads: false
            separate_signature: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
