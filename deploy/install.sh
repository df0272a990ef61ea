#!/bin/sh
# Install kqn-dist, at the pinned versions, into the environment whose `python` is on the PATH.
# Usage: deploy/install.sh SOURCE_FOLDER cpu|cuda
# TORCH_INDEX may name one of PyTorch's own wheel indexes, such as the one with its CPU builds.
set -eu
source=$1
variant=$2

python -m pip install --quiet --constraint "$source/constraints.txt" ${TORCH_INDEX:+--index-url "$TORCH_INDEX" --no-deps} torch
python -m pip install --quiet --constraint "$source/constraints.txt" "${source}[cluster]"
if [ "$variant" = cuda ]; then
    python -c "import torch; assert torch.version.cuda, 'This build of PyTorch has no CUDA. Check TORCH_INDEX.'"
fi
