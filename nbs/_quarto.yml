project:
  type: website

format:
  html:
    theme: cosmo
    toc: true

website:
  sidebar:
    style: docked
    search: true
    collapse-level: 1
    contents:
      - href: index.md
        text: Overview
      - section: The course
        contents: tutorials/*.ipynb
      - section: The manual
        contents: docs/*.md
      - section: API reference
        contents:
          - api.ipynb
          - auto: [core, stores, envs, agents, rewards, credit, models, sampling, analysis, views, train, experiments, recipes, cli]

metadata-files: [nbdev.yml]
