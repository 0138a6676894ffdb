# The GPT of step_time.py, for `stretto tune`.
_modules_: ..
x-work: {_target_: workloads.gpt_ready}
model: {_ref_: x-work.make_model()}
loss: stretto.cli.gpt.next_token_loss
optimizers: {_target_: stretto.cli.gpt.make_optimizer}
algorithms:
  - {_target_: GradientClipping, max_norm: 1.0}
train_dataloader: {_ref_: x-work.data}
max_duration: 1ep
