# Zensical's settings. The build adds `nav`, which it reads from docs/index.md.
site_name: tallyloop
site_description: Runs an LLM's tool loop so that it survives a crash
use_directory_urls: false

theme:
  font: false # Web fonts would come from another host.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

# Only syntax that a git host shows too.
markdown_extensions:
  - tables
  - toc:
      permalink: true
      toc_depth: 3
  - pymdownx.highlight
  - pymdownx.superfences

validation:
  invalid_links: true
  invalid_link_anchors: true
