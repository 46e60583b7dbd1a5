#!/usr/bin/env bash
# The runs behind docs/results.md. From the repository root:
#   bash experiments/measure.sh TABLE...
# DATA is the data folder, and AUTHORS the authors' base model. Runs go to $RUNS/TABLE, and their
# summary to experiments/results/TABLE.csv.
set -euo pipefail
DATA=${DATA:-data}
AUTHORS=${AUTHORS:-model_base_60.pth}
RUNS=${RUNS:-runs}
RESULTS=${RESULTS:-experiments/results}

run() {
  local name=$1
  shift
  python -m erdfr_jax run --data_dir="$DATA" --workdir="$RUNS/$table/$name" "$@"
}

authors() {
  local flags=(--flagfile=cifar100_authors.flags --base_weights="$AUTHORS" --generator.space=features)
  run 1-features "${flags[@]}" --seeds=0,1,2
  flags+=(--base_weights="$RUNS/authors/1-features/erdfr-seed0")
  run 2-prototypes "${flags[@]}" --methods=prototypes,calibrated,teen,fecam,ranpac
  run 3-balance "${flags[@]}" --seeds=0,1,2 --favour=balance
  run 4-draws "${flags[@]}" --methods=erdfr,prototypes,calibrated --draws=10,11,12,13,14
  run 5-real "${flags[@]}" --method=real_replay
  run 6-pixels "${flags[@]}" --generator.space=pixels --generator.batch_size=32 \
    --generator.rounds=150 --generator.warm_rounds=10 --generator.pool_size=1024
}

validation() {
  local flags=(--flagfile=cifar100_authors.flags --base_weights="$AUTHORS" --protocol.validation
    --generator.space=features --draws=0,1,2)
  run 1-whole "${flags[@]}" --methods=erdfr,prototypes
  flags+=(--base_weights="$RUNS/$table/1-whole/erdfr-seed0-draw0")
  run 2-no-mirror "${flags[@]}" --noincremental.mirror
  run 3-no-calibration "${flags[@]}" --favour=none
  run 4-no-training "${flags[@]}" --incremental.steps=0
}

validation_digits() {
  for seed in 0 1 2; do
    local flags=(--protocol.validation --seed=$seed --draws=0,1,2)
    run "seed$seed/1-whole" "${flags[@]}" --methods=erdfr,prototypes
    flags+=(--base_weights="$RUNS/$table/seed$seed/1-whole/erdfr-seed$seed-draw0")
    run "seed$seed/2-no-anchor" "${flags[@]}" --nogenerator.anchor
    run "seed$seed/3-no-calibration" "${flags[@]}" --favour=none
    run "seed$seed/4-no-training" "${flags[@]}" --incremental.steps=0 --generator.space=features
  done
}

digits() {
  for seed in 0 1 2; do
    run "seed$seed" --seed=$seed --methods=erdfr,prototypes,finetune,real_replay --draws=0,1,2
  done
}

# Base training in small, on training images alone: CIFAR-100's first 20 classes at 16 px, with 150
# images a class to train on and the other 350 to score on.
PROXY=(--flagfile=cifar100.flags --dataset=folder --data_dir="$RUNS/proxy" --image_size=16
  --augment.shift=2 --protocol.base_classes=10 --protocol.sessions=2 --method=prototypes
  --draws=0,1,2,3,4 --base.batch_size=64 --base.rate=0.1)
write_proxy() {
  python - "$DATA" "$RUNS/proxy" <<'EOF'
import sys
from pathlib import Path
from PIL import Image
from erdfr_jax.data.datasets.cifar import read_cifar100
from erdfr_jax.data.datasets.download import Store

train = read_cifar100(Store(Path(sys.argv[1]), Path(sys.argv[1]))).train
for label in range(20):
    for i, image in enumerate(train.load((train.labels == label).nonzero()[0])):
        folder = Path(sys.argv[2], "train" if i < 150 else "test", str(label))
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{i}.png")
EOF
}

base_recipe() {
  write_proxy
  local flags=("${PROXY[@]}" --base.steps=1200 --noaugment.policy --nobase.average_weights)
  local rotated=--base_weights="$RUNS/$table/rot/prototypes-seed0-draw0"
  run rot "${flags[@]}"
  run rot_noavg "${flags[@]}" "$rotated" --nobase.average_rotations
  run rot_nowhite "${flags[@]}" "$rotated" --nobase.whiten
  flags+=(--base.rotations=1 --nobase.average_rotations)
  run spread "${flags[@]}"
  run policy "${flags[@]}" --augment.policy
  run ema "${flags[@]}" --base.average_weights
  run views3 "${flags[@]}" --base.views=3 --base.batch_size=43
  run plain "${flags[@]}" --base.views=1 --base.contrast=0 --base.spread=0 --base.batch_size=128 \
    --base.scale=16
}

# The whole recipe, trained three times as long. Both runs of a seed take the same steps.
averaging() {
  write_proxy
  for seed in 0 1 2; do
    run "on/seed$seed" "${PROXY[@]}" --base.steps=3600 --seed=$seed
    run "off/seed$seed" "${PROXY[@]}" --base.steps=3600 --seed=$seed --nobase.average_weights
  done
}

# The published method with each of its parts taken away in turn.
ablate() {
  run 1-paper "$@"
  set -- "$@" --base_weights="$(dirname "$(find "$RUNS/$table/1-paper" -name base | sort | head -1)")"
  run 2-no-entropy "$@" --generator.entropy_weight=0
  run 3-distill "$@" --incremental.loss=distill
  run 4-no-replay "$@" --incremental.replay_size=0
  run 5-real "$@" --method=real_replay
  run 6-prototypes "$@" --method=prototypes
}

ablation_cifar() {
  ablate --flagfile=cifar100_paper.flags --base_weights="$AUTHORS" --generator.carry_over \
    --generator.batch_size=32 --generator.rounds=100 --generator.warm_rounds=3 \
    --generator.rate_drop=1 --generator.pool_size=1280
}

ablation_digits() {
  local flags=(--flagfile=cifar100_paper.flags --flagfile=digits.flags --base.rotations=1
    --generator.rounds=150 --incremental.replay_size=10 --seeds=0,1,2,3,4)
  ablate "${flags[@]}"
  for size in 2 50; do
    run "7-replay$size" "${flags[@]}" --incremental.replay_size=$size \
      --base_weights="$RUNS/$table/1-paper/erdfr-seed0"
  done
}

# 300 steps are as many epochs as the preset gives 100 classes. The generator's budget is far smaller.
cub50() {
  local flags=(--flagfile=cub200.flags --protocol.base_classes=25 --protocol.ways=5
    --protocol.sessions=5 --protocol.draw_seed=0 --base.steps=300 --generator.batch_size=12
    --generator.rounds=160 --generator.warm_rounds=20 --generator.pool_size=480)
  run 1-cub200 "${flags[@]}" --methods=erdfr,prototypes
  flags+=(--base_weights="$RUNS/$table/1-cub200/erdfr-seed0-draw0")
  run 2-features "${flags[@]}" --generator.space=features --generator.pool_size=5120
  run 3-plain "${flags[@]}" --method=prototypes --nobase.whiten
}

# The presets that train from scratch, at budgets that two CPU cores can afford.
small_budgets() {
  local both=(--methods=prototypes,erdfr --base.rate=0.05 --base.held_out=50)
  local twenty=(--protocol.base_classes=12 --protocol.ways=4 --protocol.sessions=2 --draws=0,1,2
    --base.steps=700 --base.batch_size=24 --generator.batch_size=12 --generator.rounds=30
    --generator.warm_rounds=5 --generator.pool_size=384)
  run cifar100 --flagfile=cifar100.flags "${both[@]}" --base.steps=4000 --base.batch_size=32 \
    --generator.batch_size=32 --generator.rounds=150 --generator.warm_rounds=10 \
    --generator.pool_size=1024 --draws=auto,1,2
  run cifar100_resnet12 --flagfile=cifar100_resnet12.flags "${both[@]}" "${twenty[@]}"
  run mini_imagenet --flagfile=mini_imagenet.flags "${both[@]}" "${twenty[@]}"
  run mini_imagenet_resnet12 --flagfile=mini_imagenet_resnet12.flags "${both[@]}" \
    --protocol.base_classes=6 --protocol.ways=2 --protocol.sessions=2 --draws=0,1,2 \
    --base.steps=200 --base.batch_size=8 --base.rate=0.02 --nobase.average_rotations \
    --generator.batch_size=6 --generator.rounds=12 --generator.warm_rounds=2 \
    --generator.pool_size=96
  run mini_imagenet_all --flagfile=mini_imagenet.flags --methods=prototypes,erdfr --base.rate=0.05 \
    --base.steps=60 --base.batch_size=32 --nobase.average_rotations --generator.batch_size=16 \
    --generator.rounds=20 --generator.warm_rounds=2 --generator.pool_size=256
}

# The presets as they stand. These need an accelerator.
full() {
  local both=--methods=erdfr,prototypes
  run cifar100_authors --flagfile=cifar100_authors.flags --base_weights="$AUTHORS" $both
  run cifar100_paper --flagfile=cifar100_paper.flags --base_weights="$AUTHORS" --generator.rounds=600
  for preset in cifar100_resnet12 cub200 cifar100 mini_imagenet; do
    run $preset --flagfile=$preset.flags $both
  done
}

for table in "$@"; do
  "$table"
  python experiments/collect.py "$RUNS/$table" "$RESULTS/$table.csv"
done
