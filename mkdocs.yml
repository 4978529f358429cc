site_name: plugrl-async
site_dir: build/site
use_directory_urls: false  # so that the pages also open from a folder
hooks: [docs/mkdocs_hook.py]
watch: [README.md, CHANGELOG.md, src]

theme:
  name: readthedocs
  highlightjs: false  # it would be loaded from another server
extra_css: [docs/site.css]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            inherited_members: true
            docstring_options: {warn_missing_types: false}

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - README.md
  - docs/tutorial.md
  - Guides:
      - docs/skipping.md
      - docs/training.md
      - docs/recipes.md
      - docs/migrating.md
      - docs/sharing.md
      - docs/multiagent.md
      - docs/snapshots.md
      - docs/serving.md
      - docs/offline.md
      - docs/long-runs.md
      - docs/remote.md
  - Reference:
      - docs/engine.md
      - docs/commands.md
      - docs/families.md
      - docs/datasets.md
      - docs/protocol.md
      - docs/api.md
      - docs/docstrings.md
      - Upgrading: CHANGELOG.md
  - Design:
      - docs/reliability.md
      - docs/performance.md
      - docs/architecture.md
