#!/usr/bin/env bash
# Plays the GPU machine: no network, no packages, and pieces that come one at a time, backwards, and one of them twice.
# usage: rehearse.sh PYTHON FOLDER [arguments of benchmarks.card]
set -euo pipefail
cd "$(dirname "$0")/../.."
python=$1 folder=$(realpath "$2")
shift 2
[[ $python ]] || { echo "The rehearsal needs python3.12 on the PATH. With pyenv, set PYENV_VERSION=3.12." >&2; exit 2; }
[[ -f $folder/piece-1 ]] || { echo "$folder has no pieces. Run make offline-pack first." >&2; exit 2; }

home=$(mktemp -d)
trap 'rm -rf "$home"' EXIT
offline() {
  local TIMEFORMAT="== $1 took %1R s"
  time unshare --net --map-root-user env -i HOME="$home" PATH=/usr/bin:/bin "$python" -S -m benchmarks.offline "$@"
}

for piece in $(seq "$(find "$folder" -maxdepth 1 -name 'piece-*' | wc -l)" -1 1) 1; do
  offline receive "$folder/piece-$piece"
done
offline unpack
# A real card needs no headers, so the pieces have none. The software card is compiled against them.
ln -s "$folder/tensorflow-headers" "$(echo "$home"/.cache/mtflms-offline/venv/lib/*/site-packages)/tensorflow/include"
offline check --softgpu 4GiB
offline run --softgpu 4GiB "$@"
