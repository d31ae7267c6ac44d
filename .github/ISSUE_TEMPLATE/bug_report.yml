name: Bug report
description: A wrong result, a crash, a hang, or more memory than the docs promise.
labels: [bug]
body:
  - type: textarea
    id: problem
    attributes:
      label: What happened, and what did you expect?
      description: Paste the whole error. If the ranks printed different errors, give the first one of each.
    validations:
      required: true
  - type: dropdown
    id: stock
    attributes:
      label: What happens without the patch?
      description: Run the same job with `ZERO3_CKPT=0`.
      options:
        - I have not tried it
        - It works
        - It fails in the same way
        - It fails in another way
    validations:
      required: true
  - type: textarea
    id: check
    attributes:
      label: The output of `zero3-ckpt check`
      description: Run it in the job's environment. It prints the versions, and tests the patch on two ranks.
      render: text
    validations:
      required: true
  - type: textarea
    id: config
    attributes:
      label: Your DeepSpeed config
      render: json
    validations:
      required: true
  - type: textarea
    id: job
    attributes:
      label: The job
      description: >-
        Give the command, the model, the GPUs and nodes, the versions of libraries such as transformers, and any
        `ZERO3_CKPT_*` variables. A short script that shows the problem helps most.
    validations:
      required: true
  - type: textarea
    id: diagnostics
    attributes:
      label: For a hang or a memory problem
      description: >-
        For a hang, give the error from `zero3-ckpt run --check-ranks YOUR_COMMAND`. For memory, run
        `zero3-ckpt run --watch reports YOUR_COMMAND`, and give the output of `zero3-ckpt report reports`.
      render: text
