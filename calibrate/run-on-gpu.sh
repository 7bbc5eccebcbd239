#!/usr/bin/env bash
# Calibrates this machine's GPU, repeats NVIDIA's published timings, and checks whole steps.
# It needs no Rust, no Python and no network. docs/calibrate.md describes it.
set -euo pipefail

if [ $# -lt 2 ] || [ $# -gt 3 ]; then
    echo "usage: $0 PUBLISHED OUT [WHEELS]
  PUBLISHED  this GPU's operator tables, such as \$DRYSERVE_DATA/kernels/ops/h100_sxm
  OUT        the folder for the results; give the same one to resume
  WHEELS     the nvidia/ folder of NVIDIA's pip wheels, unless their libraries are found anyway
DRYSERVE names the binary [default: target/release/dryserve, or else the one on PATH]" >&2
    exit 2
fi
published=$1 out=$2
built=$(dirname "$0")/../target/release/dryserve
[ -x "$built" ] || built=dryserve
dryserve=${DRYSERVE:-$built}
if [ $# -eq 3 ]; then
    for folder in "$3"/*/lib; do
        [ -d "$folder" ] || { echo "$3 has no */lib folders" >&2; exit 2; }
        export LD_LIBRARY_PATH=$folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    done
fi

mkdir -p "$out"
status=0
{
    # The power limit and any other process explain a slow card. This only reads them.
    nvidia-smi 2>&1 || true
    "$dryserve" calibrate --model llama-3.1-8b --check-steps --check-published "$published" \
        --out "$out" 2>&1
} | tee -a "$out/run.log" || status=$?
echo "Finished in $SECONDS s with status $status." | tee -a "$out/run.log"
exit "$status"
