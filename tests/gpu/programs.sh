# shellcheck shell=bash disable=SC2034,SC2154
# How run.sh's stages start the bundle's programs, wait for them and end.

skip() {
  echo "DID NOT RUN: $*"
  exit "$skipped"
}

fail() {
  echo "FAILED: $*" >&2
  return 1
}

wheels() { "$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))' 2>/dev/null; }

# Sets `environment` and `loader`. The host's C and C++ runtimes are preferred, since its driver and
# its NCCL may need them to be that new. Ours serve where they are too old for the bundle.
find_libraries() {
  local path=$programs/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} folder
  # NVIDIA's libraries may come with the toolkit or with PyTorch, unknown to the system's loader.
  for folder in "$toolkit"{,/extras/CUPTI}/lib64 "$(wheels)"/nvidia/{cu[0-9]*,nccl}/lib; do
    if [[ -d $folder ]]; then path+=:$folder; fi
  done
  environment=(env "LD_LIBRARY_PATH=$path")
  loader=()
  program longleaf --version &>/dev/null ||
    loader=("$programs/runtime/ld-linux-x86-64.so.2" --library-path "$programs/runtime:$path")
}

program() { "${environment[@]}" "${loader[@]}" "$programs/bin/$1" "${@:2}"; }

# need_library NAME WHERE_FROM: skips the stage unless the programs can load it.
need_library() {
  local environment=("${environment[@]}" "LD_PRELOAD=$1") complaint
  complaint=$(program longleaf --version 2>&1 >/dev/null | head -n 1)
  [[ -z $complaint ]] || skip "it needs $2: $complaint"
}

# check_filter FILTER: each pattern that selects must match a test that is listed on standard input.
check_filter() {
  local names pattern patterns name
  mapfile -t names < <(awk '/^[^ ]/ { suite = $1 } /^  / { print suite $1 }')
  IFS=: read -ra patterns <<<"${1%%-*}"
  for pattern in "${patterns[@]:-*}"; do
    for name in "${names[@]}"; do
      # shellcheck disable=SC2053
      if [[ $name == $pattern ]]; then continue 2; fi
    done
    fail "no test matches $pattern" || return
  done
}

# gtest PROGRAM FILTER [TOOL...]
gtest() {
  local command=("${loader[@]}" "$programs/bin/$1" "--gtest_filter=$2")
  "${environment[@]}" "${command[@]}" --gtest_list_tests | check_filter "$2" &&
    "${environment[@]}" LONGLEAF_RECORDED="$here/checkpoints" "${@:3}" "${command[@]}"
}

declare -A log_of # By process id, for the servers that should be running.

# start NAME ARGS...: starts `longleaf ARGS`. Once it listens, `address` and `http_port` are its
# ports, `server` is its process id and `log` is its log.
start() {
  log=$results/$1.server.log
  : >"$log"
  "${environment[@]}" "${loader[@]}" "$programs/bin/longleaf" "${@:2}" \
    --host 127.0.0.1 --grpc-port 0 --http-port 0 --log-format json &>"$log" &
  server=$!
  log_of[$server]=$log
  within 900 "$1 to listen" logged listening || return
  address=127.0.0.1:$(grep -m1 -o '"grpc_port": *[0-9]*' "$log" | tr -dc 0-9)
  http_port=$(grep -m1 -o '"http_port": *[0-9]*' "$log" | tr -dc 0-9)
}

# serve NAME FLAGS...: as `start`, for a whole server on the GPU, and until it is ready.
serve() { start "$1" serve --device cuda "${@:2}" && within 900 "$1 to be ready" logged ready; }

logged() { grep -q "\"msg\": *\"$1\"" "$log"; }

# Under `--cuda-kernels auto`, a server whose start-up check fails only warns.
check_no_fallback() {
  ((capability != 90)) || grep '"device chosen"' "$log" | grep -q 'Hopper kernels' ||
    fail "a server fell back to the portable kernels on a Hopper card; see $log"
}

# within SECONDS WHAT COMMAND...: until the command succeeds. It gives up at once if a server ends.
within() {
  local deadline=$((SECONDS + $1)) pid
  until "${@:3}"; do
    for pid in "${!log_of[@]}"; do
      kill -0 "$pid" 2>/dev/null ||
        fail "while waiting for $2, a server ended: $(tail -n 3 "${log_of[$pid]}")" || return
    done
    ((SECONDS < deadline)) || fail "waited $1 s in vain for $2" || return
    sleep 0.02
  done
}

stop_children() {
  local pid
  for pid in $(jobs -p); do kill "$pid" 2>/dev/null; done
  wait
  log_of=()
}
