# Sourced by the launcher scripts. Sets GPUS, RANKS, SCRIPT and the rendezvous, for one node.
LAUNCH=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
GPUS=0
if [ "${DS_ACCELERATOR:-}" != cpu ]; then
  GPUS=$(python -c 'import torch; print(torch.cuda.device_count())')
fi
if [ "$GPUS" -eq 0 ]; then
  export DS_ACCELERATOR=cpu OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-lo}
fi
RANKS=${RANKS:-$((GPUS > 0 ? GPUS : 2))}
SCRIPT=${SCRIPT:-$LAUNCH/../examples/train.py}
export MASTER_ADDR=127.0.0.1
export MASTER_PORT=${MASTER_PORT:-$(python -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')}
