site_name: mer-plugin
theme: readthedocs
nav:
  - Start here: index.md
  - Diagnosis: diagnosis.md
  - Tuning: tune.md
  - Settings: settings.md
  - Your model: models.md
  - Your loop:
      - Plain torch: libraries/torch.md
      - The hook: hook.md
      - Loops without a library: libraries/loops.md
      - learn2learn: libraries/learn2learn.md
      - higher: libraries/higher.md
      - torchopt: libraries/torchopt.md
      - torchmeta: libraries/torchmeta.md
      - Hugging Face: libraries/huggingface.md
      - Several ranks: distributed.md
  - Families: families.md
  - Your own objective: objectives.md
  - The command: command.md
  - Method: method.md
  - Results: results.md
  - Tasks and data: data.md
  - The paper: paper.md
  - Performance:
      - Summary: performance.md
      - CPU: measured/cpu.md
      - CUDA: measured/cuda.md
  - API: api.md
  - Troubleshooting: troubleshooting.md
  - Contributing: contributing.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            heading_level: 3
