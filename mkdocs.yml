site_name: Sapwood
site_description: Train agents with reinforcement learning. Keep your agent, add a reward, run one command.
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
exclude_docs: |
  *.py
  __pycache__/

theme:
  font: false  # web fonts would be fetched from Google on every visit
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, search.suggest]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: green, accent: green}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: green, accent: green}

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as GitHub makes anchors

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src, agent]
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - production.md
      - migrating.md
      - coding_agents.md
      - glossary.md
      - status.md
  - Agents:
      - agents.md
      - frameworks.md
      - recording.md
      - runtimes.md
      - gateway.md
      - templates.md
  - Datasets, rewards and environments:
      - data.md
      - rewards.md
      - code.md
      - environments.md
      - terminals.md
      - worlds.md
      - vision.md
  - LLM post-training:
      - algorithms.md
      - supervised.md
      - distillation.md
      - live.md
      - adding_an_algorithm.md
  - Classic deep RL:
      - classic.md
      - classic_tasks.md
      - adding_a_classic_algorithm.md
  - Runs and tuning:
      - runs.md
      - evaluation.md
      - compare.md
      - callbacks.md
      - evolution.md
      - watching.md
      - doctor.md
      - forgetting.md
      - secrets.md
  - Serving:
      - serving.md
      - export.md
      - tinker.md
      - deployments.md
  - Scaling:
      - scaling.md
      - samplers.md
      - cluster.md
      - jobs.md
      - sizing.md
      - backends.md
  - Reference:
      - commands.md
      - python.md
      - reference.md
      - manifest.md
      - classic_manifest.md
      - benchmarks.md
      - compatibility.md
  - Design:
      - architecture.md
      - training_step.md
      - internals.md
      - development.md
