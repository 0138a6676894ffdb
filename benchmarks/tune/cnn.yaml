# The CNN of step_time.py, for `stretto tune`.
_modules_: ..
x-work: {_target_: workloads.cnn_ready}
model: {_target_: workloads.cnn}
loss: torch.nn.functional.cross_entropy
optimizers: {_target_: torch.optim.AdamW, lr: 1e-3}
train_dataloader: {_ref_: x-work.data}
max_duration: 1ep
