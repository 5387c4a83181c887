# mini-swe-agent's own prompts are 900 tokens long. These suit a small model on a CPU.
agent:
  system_template: >-
    You work in a shell. Reply with one command in a ```bash block. When you have finished, run
    echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT
  instance_template: "{{task}}"
  step_limit: 3
model:
  action_regex: "```bash\\s*\\n(.*?)\\n```"
  observation_template: "Exit code {{output.returncode}}. {{output.exception_info}}\n{{output.output[:600]}}"
  format_error_template: Reply with exactly one ```bash block.
