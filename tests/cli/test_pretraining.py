import numpy as np

from tests.support import metrics_lines

RUN = """\
model: {_target_: torch.nn.Embedding, num_embeddings: 4, embedding_dim: 4}
loss: torch.nn.functional.cross_entropy
optimizers: {_target_: torch.optim.AdamW}
train_dataloader:
  _target_: Loader
  batch_size: 4
  dataset:
    _target_: Mixture
    sources:
      web: {_target_: TokenFiles, paths: "web-*.bin", length: 4}
      code: {_target_: TokenFiles, paths: [web-0.bin], length: 4, dtype: uint16}
    weights: {web: 1, code: {_target_: MultiStep, milestones: [32tok], gamma: 3}}
max_duration: 64tok
run_dir: run
device: cpu
"""


def test_a_run_file_mixes_token_files(command, tmp_path):
    (np.arange(21, dtype="uint16") % 4).tofile(tmp_path / "web-0.bin")
    (tmp_path / "run.yaml").write_text(RUN)
    for name in ("check", "train"):
        status, _, err = command(name, "run.yaml")
        assert status == 0, err
    line = metrics_lines(tmp_path / "run")[-1]
    assert (line["data/web/samples"], line["data/code/epochs"]) == (6, 2)
    status, out, err = command("diagnose", "run.yaml", "--step", 3)
    assert status == 0 and "code" in out, err
